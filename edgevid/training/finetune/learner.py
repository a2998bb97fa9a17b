"""A network as it is trained end to end: partial batch norm, dropout and mixed precision."""

import contextlib
from collections.abc import Collection

import torch
from torch import Tensor, nn

from edgevid.models.network import Network, first_layer
from edgevid.training.ranks import Ranks

_NORMS = nn.modules.batchnorm._BatchNorm


def half_type(device: torch.device) -> torch.dtype | None:
    """What the backbone computes in, where that is not fp32."""
    if device.type != "cuda":
        return None
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


class Learner(nn.Module):
    """Every batch norm but the first keeps its statistics, gain and shift, as in TSN and TRN.

    The frames of a clip are alike, so a batch's statistics are those of a few scenes only.
    The network is changed for training, and is of no other use afterwards.
    """

    mean: Tensor
    std: Tensor
    usual: Tensor  # the mean of the features

    def __init__(self, network: Network, ranks: Ranks) -> None:
        super().__init__()
        self.network = network
        self.half_type = half_type(ranks.device)
        self._ranks = ranks
        preprocess = network.spec.branch.preprocess
        for name, values in (("mean", preprocess.mean), ("std", preprocess.std)):
            self.register_buffer(name, torch.tensor(values).float().view(-1, 1, 1), False)
        self.register_buffer("usual", torch.zeros(network.spec.branch.backbone.features))
        self.to(ranks.device).network.backbone.to(memory_format=torch.channels_last)

        for norm in self._norms()[1:]:
            for parameter in (norm.weight, norm.bias):
                if parameter is not None:
                    parameter.requires_grad_(False)
        self._leave_out_unused()
        if ranks.count > 1:
            for norm in self._norms()[:1]:
                norm.register_forward_pre_hook(self._across_ranks)
        if direct := network.head.spec.direct:
            # These rows only hand features on, and a step on all of each would drown its one.
            trained = torch.arange(network.head.spec.width, device=ranks.device)[:, None] < (
                network.head.spec.width - direct
            )
            network.head.get_parameter("embed.weight").register_hook(lambda grad: grad * trained)

    def forward(self, clips: Tensor, keep: Tensor | None = None) -> Tensor:
        """uint8 [batch, frames, C, H, W] → logits. `keep` [batch, features] is dropout's mask."""
        features = self._features(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
        if keep is not None:
            # One mask for the whole window: a mask for each frame would look like motion. A dropped
            # feature takes its mean, since a fitted head has never met it at zero.
            features = self.usual + (features - self.usual) * keep[:, None]
        return self.network.head(features)

    @torch.no_grad()
    def settle(self, frames: Tensor, input_is_new: bool) -> None:
        """Take the statistics of some training frames, uint8 [n, C, H, W].

        The first norm's gain and shift make up for its new statistics, so that the first step
        starts from the model as it was. A new first layer has no past to keep.
        """

        def adopt(norm: _NORMS, inputs: tuple[Tensor, ...]) -> None:
            assert norm.running_mean is not None and norm.running_var is not None
            variance, mean = torch.var_mean(inputs[0].float(), dim=(0, 2, 3))
            if norm.affine and not input_is_new:
                gain = norm.weight / (norm.running_var + norm.eps).sqrt()
                norm.bias.add_(gain * (mean - norm.running_mean))
                norm.weight.copy_(gain * (variance + norm.eps).sqrt())
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)

        self.eval()
        with contextlib.ExitStack() as hooks:
            for norm in self._norms()[:1]:
                hooks.enter_context(norm.register_forward_pre_hook(adopt))
            self.usual.copy_(self._features(frames.to(self.mean.device)).mean(dim=0))

    def train(self, mode: bool = True) -> "Learner":
        """The backbone's own dropout stays off: its draws would depend on the number of ranks."""
        super().train(mode)
        self.network.backbone.eval()
        if mode and self._ranks.count == 1:
            for norm in self._norms()[:1]:
                norm.train()
        return self

    def parameters_by_age(self, new_parts: Collection[str]) -> list[list[nn.Parameter]]:
        """Those to train: the ones that have learnt before, and a new "head" or "input"'s."""
        new = set(self.network.head.parameters() if "head" in new_parts else ())
        if "input" in new_parts:
            new |= set(first_layer(self.network.backbone).parameters())
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return [[p for p in trained if p not in new], [p for p in trained if p in new]]

    def _features(self, frames: Tensor) -> Tensor:
        frames = ((frames - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        with torch.autocast(frames.device.type, self.half_type, self.half_type is not None):
            return self.network.backbone(frames).float()

    def _norms(self) -> list[_NORMS]:
        return [m for m in self.network.backbone.modules() if isinstance(m, _NORMS)]

    def _leave_out_unused(self) -> None:
        """Layers past the backbone's tap get no gradient, for which other ranks would wait."""
        blank = torch.zeros(1, len(self.mean), *self.network.spec.branch.preprocess.size)
        self.network.eval().backbone(blank.to(self.mean.device)).sum().backward()
        for parameter in self.network.backbone.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        self.zero_grad()

    def _across_ranks(self, norm: _NORMS, inputs: tuple[Tensor, ...]) -> Tensor | None:
        """Make a norm in evaluation mode act as in training on all ranks' frames together.

        torch's SyncBatchNorm runs on no CPU, and would drop the activation that timm's norms hold.
        """
        if not self.training:
            return None
        x = inputs[0].float()
        spread, centre = torch.var_mean(x, dim=(0, 2, 3), correction=0)
        own = torch.stack([torch.ones_like(centre), centre, spread + centre.square()]).double()
        count, total, squares = self._ranks.sum(own * (x.numel() / x.shape[1]))
        mean = total / count
        variance = squares / count - mean.square()
        assert norm.running_mean is not None and norm.running_var is not None
        with torch.no_grad():
            share = norm.momentum or 0.1
            norm.running_mean.lerp_(mean.float(), share)
            norm.running_var.lerp_((variance * count / (count - 1)).float(), share)
        scale = ((norm.running_var + norm.eps) / (variance + norm.eps)).sqrt()
        shift = norm.running_mean - mean * scale
        return torch.addcmul(shift.float().view(-1, 1, 1), x, scale.float().view(-1, 1, 1))
