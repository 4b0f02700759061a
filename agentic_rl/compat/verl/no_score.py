"""In verl, a reward model's score replaces the function's. Here it is added, so to this one's."""


def compute_score(solution_str: str) -> float:
    return 0.0
