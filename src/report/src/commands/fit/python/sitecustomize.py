"""Python loads this at start-up, in every process of a simulated job."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

import gpusim_exit  # type: ignore[import-not-found]  # noqa: F401

import gpuwatch_fit.start


def load_the_users_own() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


gpuwatch_fit.start.start()
load_the_users_own()
