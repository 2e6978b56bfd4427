"""The steppers, in the words of ``compiler.lanes``. One source runs as SIMD, on CUDA and on NumPy.

Throughout, ``m`` is the ``Layout``, ``s`` the ``Settings``, ``w`` the workspace, ``model`` the generated
routines and ``c`` their constants. Times count from the start of the lane's experiment. No lane's result
depends on the other lanes.
"""
