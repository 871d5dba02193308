"""Unmask policies. Each module here is one `unmask_policy`, named after its file, and has `policy: Policy`."""

import pkgutil


def policy_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]
