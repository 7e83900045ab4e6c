"""With this folder on PYTHONPATH, every run of every process takes two small steps.

The docs' examples can then run as they are printed. vlp is not imported until they import it.
"""

import sys
from importlib.machinery import PathFinder

SHORT = {"train.steps": 2, "train.batch_size": 8}


class ShortenOnImport:
    def find_spec(self, name, path, target=None):
        if name != "vlp.train.run":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_shorten(module):
            execute(module)
            resolve = module.resolve
            module.resolve = lambda *given: resolve(resolve(*given), SHORT)

        spec.loader.exec_module = execute_and_shorten
        return spec


sys.meta_path.insert(0, ShortenOnImport())
