import itertools

import numpy as np

from . import bfloat16, case, f, fixed, floats, ints, mask, unit

for shapes in (((2, 1, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3)), ((3, 4), (4,))):
    case("matmul linalg_matmul", *(f(*shape) for shape in shapes))
case("mm", f(3, 4), f(4, 2))
case("mm", ints(9, 3, 4), ints(9, 4, 2))
case("_grouped_mm", f(6, 4), f(3, 4, 4), np.array([2, 2, 6], np.int32))
case("bmm", f(2, 3, 4), f(2, 4, 2))
case("mv", f(3, 4), f(4))
case("dot outer linalg_cross", f(3), f(3))
case("linear", f(2, 3, 4), f(5, 4), f(5))
case("linear", f(4, dtype=bfloat16), f(5, 4, dtype=bfloat16))
case("bilinear", f(2, 3), f(2, 4), f(5, 3, 4), f(5))
case("addmm", f(2), f(3, 4), f(4, 2), beta=0.5, alpha=2)
case("addmm", floats(np.nan), f(3, 4), f(4, 2), beta=0)
case("addmv", f(3), f(3, 4), f(4))
case("baddbmm", f(3, 2), f(2, 3, 4), f(2, 4, 2), alpha=0.5)
case("einsum", "b...i, ij -> b...j", [f(2, 3, 4), f(4, 2)])
case("einsum", "ii", [f(3, 3)])
case("linalg_vecdot kron", f(2, 3), f(1, 3))
SQUARES = f(2, 3, 3) / 2 + 3 * np.eye(3, dtype=np.float32)
case("linalg_inv inverse linalg_det det linalg_slogdet slogdet logdet linalg_matrix_exp matrix_exp", SQUARES)
case("trace", f(3, 4))
case("linalg_matrix_power matrix_power", SQUARES, -2)
case("linalg_cholesky", SQUARES @ SQUARES.mT, upper=True)
LOPSIDED = SQUARES @ SQUARES.mT + np.triu(SQUARES, 1) / 4  # Its triangles disagree.
for upper in (False, True):
    case("linalg_cholesky linalg_cholesky_ex", LOPSIDED, upper=upper)
    case("linalg_eigh linalg_eigvalsh", LOPSIDED, "LU"[upper])
    # PyTorch's gradients of the next two read the whole factor.
    for factor in (np.linalg.cholesky(LOPSIDED, upper=upper), fixed(LOPSIDED)):
        case("cholesky_inverse", factor, upper)
        case("cholesky_solve", SQUARES[0, :, :2], factor, upper)
    case("triangular_solve", SQUARES[0, :, :2], LOPSIDED, upper, True)
case("linalg_solve", SQUARES, f(2, 3))
case("linalg_solve", SQUARES, f(4, 3), left=False)
case("linalg_solve_triangular", SQUARES, f(3, 2), upper=True)
case("linalg_solve_triangular", SQUARES, f(2, 3), upper=True, left=False, unitriangular=True)
case("tensordot", f(2, 3, 4), f(4, 2), [0, 2], [1, 0])

for rank in (1, 2, 3):
    image, ones = f(2, 4, *(6, 5, 4)[:rank]), [1] * rank
    kernel, transposed = f(6, 2, *(3, 2, 2)[:rank]), f"conv_transpose{rank}d{'.input' * (rank > 1)}"
    case(f"conv{rank}d", image, kernel, f(6), [2] * rank, ones, ones, 2)
    case(f"conv{rank}d.padding", image[0], kernel, None, ones, "same", [3] * rank, 2)
    case(transposed, image, f(4, 3, *(3, 2, 2)[:rank]), f(6), [2] * rank, ones, ones, 2, [2] * rank)
    for ceil in (False, True):
        pools = f"max_pool{rank}d max_pool{rank}d_with_indices"
        case(pools, np.round(image), [3] * rank, [2] * rank, ones, ones, ceil)
        case(pools, image[0], [2] * rank, [], [0] * rank, [2] * rank, ceil)
        for padding_counts in (False, True):
            case(f"avg_pool{rank}d", image, [3] * rank, [2] * rank, ones, ceil, padding_counts)
    for size in (ones, [2] * rank, [4, 7, 3][:rank]):
        case(f"adaptive_avg_pool{rank}d" + f" _adaptive_avg_pool{rank}d" * (rank > 1), image, size)
        case(f"adaptive_max_pool{rank}d", np.round(image), size)
    nearest = [f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d"]
    mixing = [f"upsample_{('', 'bi', 'tri')[rank - 1]}linear{rank}d"]
    mixing += ["upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"] * (
        rank == 2
    )
    for name, options in [*((name, ()) for name in nearest), *itertools.product(mixing, ((False,), (True,)))]:
        case(name, image[:1, :2], [4, 8, 4][:rank], *options)
        case(f"{name}.vec", image[:1, :2], None, *options, [2.0] * rank)
        case(f"{name}.vec", image[:1, :2], None, *options, [1.7, 0.7, 1.3][:rank])

IMAGE = f(2, 4, 6, 5)
case("avg_pool2d", IMAGE, [2, 3], [], [0], False, True, 5)
case("convolution", IMAGE, f(4, 1, 3, 3), f(4), [1, 2], [1, 0], [1, 1], False, [0, 0], 4)
case("convolution", IMAGE, f(4, 2, 2, 2), None, [2], [2], [1], True, [0], 1)
case("max_unpool2d", floats([[1, 2], [2, 3]]), np.array([[[0, 5], [5, 8]]]), [3, 3])
case("im2col", IMAGE, [2, 3], [2, 1], [1, 0], [1, 2])
case("col2im", f(2, 12, 12), [6, 5], [2, 3], [2, 1], [1, 0], [1, 2])
for mode, padding, corners in itertools.product(range(3), range(3), (False, True)):
    case("grid_sampler_2d", IMAGE, f(2, 3, 2, 2) * 1.5, mode, padding, corners)
case("grid_sampler grid_sampler_3d", f(1, 2, 3, 4, 2), f(1, 2, 2, 2, 3), 0, 0, False)
case("affine_grid_generator", f(2, 2, 3), [2, 1, 3, 4], False)
case("affine_grid_generator", f(2, 3, 4), [2, 1, 3, 4, 2], True)

RUNNING = fixed(f(4)), fixed(unit(4))
for affine in ((f(4), f(4)), (None, None)):
    case("layer_norm native_layer_norm", f(2, 3, 4), [4], *affine, 1e-5)
    case("rms_norm", f(2, 3, 4), [4], affine[0])
    case("group_norm", IMAGE, 2, *affine)
    case("native_group_norm", IMAGE, *affine, 2, 4, 30, 2, 1e-5)
    case("_native_batch_norm_legit_no_training", IMAGE, *affine, *RUNNING, 0.1, 1e-5)
    case("_native_batch_norm_legit.no_stats", IMAGE, *affine, True, 0.1, 1e-5)
    case("native_batch_norm _native_batch_norm_legit", IMAGE, *affine, *RUNNING, False, 0.1, 1e-5)
    case("batch_norm instance_norm", IMAGE, *affine, *RUNNING, False, 0.1, 1e-5, False)
    case("batch_norm instance_norm", IMAGE, *affine, None, None, True, 0.1, 1e-5, False)
    for training in (False, True):
        case("_native_batch_norm_legit_functional", IMAGE, *affine, *RUNNING, training, 0.3, 1e-5)
case("layer_norm rms_norm", f(2, 3, 4, dtype=bfloat16), [3, 4])
case("_batch_norm_with_update_functional _batch_norm_no_update", IMAGE, f(4), f(4), *RUNNING, 0.1, 1e-5)
case("_weight_norm", f(3, 4, 2), f(3, 1, 1))
case("_weight_norm", f(3, 4, 2), f(1, 1, 2), 2)

ATTENTION, QKV = "scaled_dot_product_attention", (f(2, 4, 3, 8), f(2, 4, 5, 8), f(2, 4, 5, 6))
SEEN = mask(2, 1, 3, 5) & np.array([True, False, True])[:, None]
case(ATTENTION, *QKV)
case(ATTENTION, *QKV, None, 0.0, True, scale=0.3)
case(ATTENTION, *QKV, SEEN)
case(ATTENTION, *QKV, np.where(SEEN, f(3, 5), -np.inf))
case(ATTENTION, *QKV, fixed(np.where(SEEN, 0, np.finfo(np.float32).min)))
case(ATTENTION, QKV[0], f(2, 2, 5, 8), f(2, 2, 5, 6), SEEN, enable_gqa=True)
case(ATTENTION, *(x[0, 0].astype(bfloat16) for x in QKV))
case("dropout feature_dropout native_dropout", IMAGE, 0.5, False)
case("dropout feature_dropout native_dropout", IMAGE, 1.0, True)


def recurrent_parameters(gates, layers, directions, biases, projection=0):
    output, parameters = projection or 4, []
    for layer, _ in itertools.product(range(layers), range(directions)):
        parameters += [f(4 * gates, output * directions if layer else 3) / 2, f(4 * gates, output) / 2]
        parameters += [f(4 * gates) for _ in range(2 * biases)] + [f(projection, 4)] * bool(projection)
    return parameters


for name, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)):
    for layers, directions, biases in ((1, 1, False), (2, 2, True)):
        state = [f(layers * directions, 2, 4) for _ in range(2)] if gates == 4 else f(layers * directions, 2, 4)
        options = biases, layers, 0.0, True, directions == 2, biases
        sequence = f(2, 3, 3) if biases else f(3, 2, 3)
        parameters = recurrent_parameters(gates, layers, directions, biases)
        case(f"{name}.input", sequence, state, parameters, *options)
        if biases:
            case(f"{name}.data", sequence.reshape(6, 3)[:4], np.array([2, 1, 1]), state, parameters, *options[:-1])
    case(f"{name}_cell", f(2, 3), [f(2, 4), f(2, 4)] if gates == 4 else f(2, 4), *recurrent_parameters(gates, 1, 1, 1))
PROJECTED = [f(1, 2, 2), f(1, 2, 4)], recurrent_parameters(4, 1, 1, True, 2)
case("lstm.input", f(3, 2, 3), *PROJECTED, True, 1, 0.0, False, False, False)
STEPS = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
case("_pack_padded_sequence", STEPS, np.array([3, 3, 1]), False)
case("_pack_padded_sequence", STEPS, np.array([3, 2, 2, 1]), True)
case("_pad_packed_sequence", STEPS[:, 0], np.array([2, 1, 1]), False, 0.0, 0)
case("_pad_packed_sequence", STEPS[:, 0], np.array([3, 1]), True, -1.0, 4)

WORDS, BAGS = np.array([1, 4, 1, 0, 2, 1]), np.array([0, 2, 2, 6])
case("embedding", f(5, 3), WORDS.reshape(2, 3))
case("embedding", f(5, 3), WORDS, 0, True)
for mode in range(3):
    case("_embedding_bag embedding_bag", f(5, 3), WORDS, BAGS[:-1], False, mode)
    case("_embedding_bag embedding_bag.padding_idx", f(5, 3), WORDS, BAGS, False, mode, False, None, True, 4)
case("_embedding_bag", f(5, 3), WORDS, BAGS, False, 0, False, f(6))
case("embedding_bag.padding_idx", f(5, 3), WORDS, BAGS, False, 1, False, None, False, -1)
case("_embedding_bag_forward_only", fixed(f(5, 3)), WORDS, BAGS)

LABELS = np.array([2, -100, 0, 3, 2])
for reduction in range(3):
    case("mse_loss l1_loss huber_loss smooth_l1_loss", floats(0, 1, 2, -3, 0.2), floats(0, 0, 0.5, 1, 0), reduction)
    case("kl_div", f(3, 4), unit(3, 4), reduction)
    case("binary_cross_entropy", unit(3, 4), unit(3, 4), fixed(unit(4)), reduction)
    case("binary_cross_entropy_with_logits", f(3, 4), unit(3, 4), fixed(unit(4)), fixed(unit(4)), reduction)
    for weight in (None, fixed(unit(4))):
        case("nll_loss nll_loss_nd nll_loss_forward cross_entropy_loss", f(5, 4), LABELS, weight, reduction, -100)
        case("nll_loss2d nll_loss2d_forward", IMAGE, ints(4, 2, 6, 5), weight, reduction, 1)
        case("cross_entropy_loss", f(5, 4), LABELS, weight, reduction, -100, 0.2)
        case("cross_entropy_loss", f(2, 4, 3), unit(2, 4, 3), weight, reduction, -100, 0.2)
LOG_P = np.log(np.linspace(0.05, 0.6, 72, dtype=np.float32)).reshape(6, 3, 4)
ROWS, RUN = np.array([[1, 1, 2], [3, 0, 0], [2, 2, 0]]), np.array([1, 1, 2, 3, 2, 2])
for targets, lengths in [(ROWS, [3, 0, 2]), (RUN, [3, 0, 3])]:
    case("_ctc_loss ctc_loss.IntList", LOG_P, targets, [6, 4, 3], [3, 1, 2])
    case("_ctc_loss.Tensor ctc_loss.Tensor", LOG_P, targets, np.array([5, 4, 2]), np.array([3, 1, 2]))
    for reduction in (0, 1, 2):
        case("ctc_loss.IntList", LOG_P, targets, [3, 6, 6], lengths, 0, reduction, True)
case("ctc_loss.IntList", LOG_P[:2], RUN, [2, 2, 2], [5, 1, 0], 0, 0, True)
case("ctc_loss.Tensor", LOG_P[:, 0], RUN[:3], np.array(6), np.array(3), 3, 0)
case("cross_entropy_loss nll_loss", f(4), ints(4))
case("huber_loss smooth_l1_loss", f(6), f(6), 1, 0.5)
case("soft_margin_loss", f(4), fixed(floats(1, -1, 1, 1)))
case("margin_ranking_loss", f(4), f(4), floats(1, -1, 1, 1), 0.3)
case("triplet_margin_loss", f(5, 3), f(5, 3), f(5, 3), 0.5, 2.0, 1e-6, True)
case("kl_div", f(3), f(3), log_target=True)
case("binary_cross_entropy", floats(0, 1, 0, 1), fixed(floats(0, 1, 1, 0)), None, 0)
case("binary_cross_entropy_with_logits", floats(0, -200, 200), floats(1, 1, 0))

ALL = [True] * 3
case("_adaptive_avg_pool2d_backward", f(2, 4, 4, 2), IMAGE)
case("avg_pool2d_backward", f(2, 4, 3, 3), IMAGE, [3, 3], [2, 2], [1, 1], False, False, None)
CORNERS = np.broadcast_to(np.array([[0, 3], [11, 12], [25, 28]]), (2, 4, 3, 2))
case("max_pool2d_with_indices_backward", f(2, 4, 3, 2), IMAGE, [2, 2], [2, 2], [0, 0], [1, 1], False, CORNERS)
case("embedding_dense_backward", f(6, 3), WORDS, 5, 0, False)
case("embedding_dense_backward", fixed(f(6, 3)), WORDS, 5, -1, True)
case("convolution_backward", f(2, 3, 4, 3), IMAGE, f(3, 4, 3, 3), [3], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, ALL)
SAVED = [fixed(x) for x in (f(2, 4, 6, 5), IMAGE, f(2, 4, 6, 1), unit(2, 4, 6, 1), f(5), f(5))]
case("native_layer_norm_backward", *SAVED[:2], [5], *SAVED[2:], ALL)
case("native_group_norm_backward", *SAVED[:2], fixed(f(2, 2)), fixed(unit(2, 2)), fixed(f(4)), 2, 4, 30, 2, ALL)
