from cudaep.device.cuda.context import Context

class Multiplier:
    def __init__(self, context: Context) -> None: ...
