def tune(device, progress):
    raise NotImplementedError
