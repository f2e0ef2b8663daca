"""The .proto files of `rankmem.v1` and the code generated from them (`make proto`)."""
