"""The fused recurrent cells, which torch calls on accelerators and has no CPU kernel for."""

import torch

aten = torch.ops.aten


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    opened = [enter.sigmoid(), forget.sigmoid(), candidate.tanh(), leave.sigmoid()]
    new_cell = opened[1] * cell + opened[0] * opened[2]
    return opened[3] * new_cell.tanh(), new_cell, torch.cat(opened, 1)


def lstm_backward(of_hidden, of_cell, cell, new_cell, workspace, has_bias):
    enter, forget, candidate, leave = workspace.chunk(4, 1)
    squashed = new_cell.tanh()
    of_hidden = torch.zeros_like(cell) if of_hidden is None else of_hidden
    total = _biased(of_hidden * leave * (1 - squashed**2), of_cell)
    of_gates = torch.cat(
        [
            total * candidate * enter * (1 - enter),
            total * cell * forget * (1 - forget),
            total * enter * (1 - candidate**2),
            of_hidden * squashed * leave * (1 - leave),
        ],
        1,
    )
    return of_gates, total * forget, of_gates.sum(0) if has_bias else None


def gru(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, hidden_new], 1)


def gru_backward(of_output, workspace, has_bias):
    reset, update, new, hidden, hidden_new = workspace.chunk(5, 1)
    of_new = of_output * (1 - update) * (1 - new**2)
    of_update = of_output * (hidden - new) * update * (1 - update)
    of_reset = of_new * hidden_new * reset * (1 - reset)
    of_input = torch.cat([of_reset, of_update, of_new], 1)
    of_hidden = torch.cat([of_reset, of_update, of_new * reset], 1)
    of_biases = (of_input.sum(0), of_hidden.sum(0)) if has_bias else (None, None)
    return of_input, of_hidden, of_output * update, *of_biases


KERNELS = {
    aten._thnn_fused_lstm_cell.default: lstm,
    aten._thnn_fused_lstm_cell_backward_impl.default: lstm_backward,
    aten._thnn_fused_gru_cell.default: gru,
    aten._thnn_fused_gru_cell_backward.default: gru_backward,
}
