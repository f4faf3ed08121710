"""Python runs this first in every command on a test's nodes. It spares each rank seconds that no test looks at."""

import sys
from importlib.machinery import PathFinder

# As for a user who has only requirements.txt. If PEFT is there, transformers imports it and all that it needs.
sys.modules["peft"] = None


class SmallProbe:
    """The limit that `support.ranks` sets too. Importing the module here would load torch into every process."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "shardline.runtime.probe.measure":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_limit(module):
            execute(module)
            module.LARGEST_MESSAGE = 2**20

        spec.loader.exec_module = execute_and_limit
        return spec


sys.meta_path.insert(0, SmallProbe)
