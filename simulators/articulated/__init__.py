"""`Articulated`: the model of MuJoCo's manual (Todorov, Erez and Tassa, 2012), with an exact gradient."""
