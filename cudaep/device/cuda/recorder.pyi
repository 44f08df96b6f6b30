from cudaep.device.cuda.context import Context

class Recorder:
    def __init__(self, context: Context) -> None: ...
