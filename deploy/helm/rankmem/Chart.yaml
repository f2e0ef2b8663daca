apiVersion: v2
name: rankmem
description: Says which rank of a PyTorch job runs out of GPU memory first, when, and why
version: 0.1.0
appVersion: 0.1.0
