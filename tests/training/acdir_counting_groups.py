"""Runs `acdir`, then prints how many process groups carried its collectives, and how many of them are still alive."""

import sys
import weakref

from torch import distributed

from acdir_server.commands import main

used = set()


def counting(collective):
    def call(*arguments, group=None):
        used.add(weakref.ref(group or distributed.group.WORLD))
        return collective(*arguments, group=group)

    return call


if __name__ == "__main__":
    distributed.all_gather_object = counting(distributed.all_gather_object)
    distributed.all_reduce = counting(distributed.all_reduce)
    status = main(sys.argv[1:])
    print(f"groups used: {len(used)}, still alive: {sum(group() is not None for group in used)}")
    sys.exit(status)
