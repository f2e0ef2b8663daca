_global_optimizer_post_hooks = {}


def register_optimizer_step_post_hook(hook):
    _global_optimizer_post_hooks[id(hook)] = hook


class Optimizer:
    param_groups = ()

    def step(self):
        for hook in _global_optimizer_post_hooks.values():
            hook(self, (), {})
