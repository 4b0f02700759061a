def get_cann_version(module="CANN"):
    return {"CANN": "9.1.0", "DRIVER": "25.5.0"}[module]
