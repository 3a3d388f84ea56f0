"""The simulator's exception."""


class SimulationError(Exception):
    pass


def check_modelled(is_modelled, description):
    if not is_modelled:
        raise SimulationError(f"unknown opcode or form: {description}")
