def check_support(graph, device):
    pass
