def global_stream():
    return "a side stream"
