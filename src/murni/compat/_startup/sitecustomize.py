"""Python imports this as it starts, if this folder is on its path. It then gives way to the module that it hides."""

import os
import sys

if __name__ == "sitecustomize":
    __import__("_murni_alias")
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    del sys.modules[__name__]
    __import__(__name__)  # If there is none, `site` takes the error to mean just that.
