"""A backend whose outputs are its inputs."""


class Echo:
    """Returns its inputs."""

    @classmethod
    def prepare(cls, model, device):
        return cls()

    def run(self, inputs):
        return inputs
