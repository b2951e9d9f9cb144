"""The binary Tree-LSTM of Tai, Socher and Manning (2015), with a score for each class at every node."""

import itertools
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from exptrain.models.arguments import Probability, Width


class TreeLSTM(nn.Module):
    def __init__(
        self,
        vocabulary: Annotated[int, Field(ge=1)],
        classes: Width,
        embedding: Width = 100,
        hidden: Width = 100,
        dropout: Probability = 0.0,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, embedding, sparse=sparse)
        # Small, so that a word that is rare or unknown says little.
        nn.init.normal_(self.words.weight, std=0.02)
        self.leaf = nn.Linear(embedding, 3 * hidden)
        self.branch = nn.Linear(2 * hidden, 5 * hidden)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden, classes)

    def forward(self, trees: Tensor) -> Tensor:
        """Scores as `cross_entropy` takes them: (nodes, classes) for one tree, (trees, classes, nodes) for a batch."""
        word, left, right, height = trees.reshape(-1, 4).unbind(1)
        padding, *counts = (height + 1).bincount().tolist()
        order = height.argsort(stable=True)[padding:]
        leaves, branches = order[: counts[0]], order[counts[0] :]
        # Padding and absent children point at one more row, of zeros.
        place = torch.full_like(height, len(order)).index_copy_(0, order, torch.arange(len(order), device=order.device))
        offsets = torch.stack([left, right], 1)[branches]
        children = place[branches[:, None] + offsets].where(offsets > 0, len(order))

        gates = self.leaf(self.dropout(self.words(word[leaves]))).to(self.branch.weight.dtype)
        output_gate, input_gate, update = gates.chunk(3, 1)
        memory = input_gate.sigmoid() * update.tanh()
        state = output_gate.sigmoid() * memory.tanh()
        states = _Upwards.apply(state, memory, self.branch.weight, self.branch.bias, children, counts[1:])
        scores: Tensor = self.output(self.dropout(states)).index_select(0, place)
        return scores if trees.ndim == 2 else scores.view(*trees.shape[:2], -1).transpose(1, 2)


class _Upwards(torch.autograd.Function):
    """The states of all nodes from those of the leaves, one level of all the trees at a time.

    Autograd would make a gradient of the weights, and of all the states, at every level. This makes one of each,
    and the model's forward and backward pass is about 1.7 times as fast for it.
    """

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(
        context: Any, state: Tensor, memory: Tensor, weight: Tensor, bias: Tensor, children: Tensor, counts: list[int]
    ) -> Tensor:
        leaves, width = state.shape
        states, memories = (nn.functional.pad(known, (0, 0, 0, len(children) + 1)) for known in (state, memory))
        gates = state.new_empty(len(children), 5 * width)
        spans = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
        for start, end in spans:
            below, rows = children[start:end].view(-1), slice(leaves + start, leaves + end)
            level = torch.addmm(bias, states.index_select(0, below).view(-1, 2 * width), weight.T, out=gates[start:end])
            level[:, :-width].sigmoid_()
            output_gate, input_gate, keep_left, keep_right, update = level.chunk(5, 1)
            left, right = memories.index_select(0, below).view(-1, 2, width).unbind(1)
            memory = torch.mul(input_gate, update.tanh_(), out=memories[rows])
            memory.addcmul_(keep_left, left).addcmul_(keep_right, right)
            torch.mul(output_gate, memory.tanh(), out=states[rows])
        context.save_for_backward(states, memories, gates.view(-1, 5, width), weight, children)
        context.spans = spans
        return states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, memories, gates, weight, children = context.saved_tensors
        leaves, width = len(states) - len(children) - 1, states.shape[1]
        d_states, d_memories = gradient.contiguous().clone(), torch.zeros_like(memories)
        output_gate, input_gate, update, keep = gates[:, 0], gates[:, 1], gates[:, 4], gates[:, 2:4]
        squashed = memories[leaves:-1].tanh()
        through_state = output_gate * (1 - squashed.square())
        # Each gate's slope times what the gate multiplies. The loop adds the factor that comes from above.
        d_gates = gates * (1 - gates)
        d_gates[:, 0].mul_(squashed)
        d_gates[:, 1].mul_(update)
        d_gates[:, 2:4].mul_(memories[children])
        d_gates[:, 4] = input_gate * (1 - update.square())
        for start, end in reversed(context.spans):
            below, rows, level = children[start:end].view(-1), slice(leaves + start, leaves + end), d_gates[start:end]
            d_state = d_states[rows]
            d_memory = d_memories[rows].addcmul_(d_state, through_state[start:end]).unsqueeze(1)
            level[:, 0].mul_(d_state)
            level[:, 1:].mul_(d_memory)
            d_memories.index_add_(0, below, (keep[start:end] * d_memory).view(-1, width))
            d_states.index_add_(0, below, (level.flatten(1) @ weight).view(-1, width))
        d_weight = d_gates.flatten(1).T @ states[children].flatten(1)
        return d_states[:leaves], d_memories[:leaves], d_weight, d_gates.flatten(1).sum(0), None, None
