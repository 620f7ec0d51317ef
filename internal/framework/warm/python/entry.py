"""Makes this process a warm parent. It is installed as sitecustomize, so it runs before Python turns to the program.

Only a forked rank gets past the call below. Python then runs its program as it would have anyway, which is why argv,
__main__, tracebacks and the exit need no imitation. Any version of Python must be able to compile this file: after a
SyntaxError, the parent would run the program itself.
"""

import os
import sys

try:
    from muster_warm.serve import serve

    serve()
except BaseException as error:
    try:
        os.write(0, ("cold its parent failed: " + repr(error) + "\n").encode())
    finally:
        os._exit(1)

for name in list(sys.modules):
    if name.split(".")[0] in ("muster_warm", "sitecustomize"):
        del sys.modules[name]
# The hook or the user's own, as in a cold rank. If there is none, Python takes the ImportError to mean just that.
__import__("sitecustomize")
