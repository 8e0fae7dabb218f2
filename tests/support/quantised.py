from torch import nn

from support.training import points, task_of


def quantised(kind, scale=1.0):
    """A task with a frozen bitsandbytes layer, whose weights are multiplied by `scale`."""
    import bitsandbytes as bnb

    def model():
        if kind == "int8":
            base = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=6.0)
        else:
            base = bnb.nn.Linear4bit(64, 64, quant_type=kind[-3:], compress_statistics="nested" in kind)
        base.requires_grad_(False).weight.data.mul_(scale)
        return nn.Sequential(nn.Linear(6, 64), base, nn.Tanh(), nn.Linear(64, 3))

    return task_of(model, test_data=lambda: points("test"))
