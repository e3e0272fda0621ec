"""Calls Rankwise's top-k on PyTorch tensors, and compares it with a stable sort.

cargo build --release -p rankwise-topk
python kernels/capi/examples/torch_topk.py target/release/librankwise_topk.so
"""

import ctypes
import sys
import weakref
from ctypes import c_char_p, c_int32, c_int64, c_void_p

import torch

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def load(path: str) -> ctypes.CDLL:
    """Opens the library and declares what rankwise_topk.h does."""
    library = ctypes.CDLL(path)
    library.rankwise_topk_create.argtypes = [c_int32, c_int32]
    library.rankwise_topk_create.restype = c_void_p
    sizes, lengths = [c_int64] * 4, (c_void_p, c_int64, c_void_p)
    library.rankwise_topk_run.argtypes = [c_void_p, c_void_p, *sizes, *lengths, c_int32, c_void_p, c_void_p, c_void_p]
    library.rankwise_topk_destroy.argtypes = [c_void_p]
    library.rankwise_topk_last_error.restype = c_char_p
    return library


class TopK:
    """Top-k of one dtype on the current device. Use one for each stream."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self.library, self.dtype, self.device = library, dtype, torch.device("cuda", torch.cuda.current_device())
        self.handle = library.rankwise_topk_create(self.device.index, DTYPES[dtype])
        if not self.handle:
            raise RuntimeError(library.rankwise_topk_last_error().decode())
        weakref.finalize(self, library.rankwise_topk_destroy, self.handle)

    def __call__(
        self, scores: torch.Tensor, k: int, sort: bool = False, seq_lens: torch.Tensor | None = None, next_n: int = 1
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The values and int32 indices of each row's best k, on the current stream."""
        rows, columns = scores.shape
        if (scores.dtype, scores.device, scores.stride(1)) != (self.dtype, self.device, 1):
            raise ValueError(f"scores must be contiguous rows of {self.dtype} on {self.device}")
        if seq_lens is not None:
            if len(seq_lens) * next_n < rows:
                raise ValueError("seq_lens needs a length for every next_n rows")
            seq_lens = seq_lens.to(self.device, torch.int32).contiguous()
        values, indices = scores.new_empty(rows, k), scores.new_empty(rows, k, dtype=torch.int32)
        sizes = rows, columns, scores.stride(0), k
        lengths = None if seq_lens is None else seq_lens.data_ptr(), next_n, None
        outputs = indices.data_ptr(), values.data_ptr()
        stream = torch.cuda.current_stream(self.device).cuda_stream
        if self.library.rankwise_topk_run(self.handle, scores.data_ptr(), *sizes, *lengths, sort, *outputs, stream):
            raise RuntimeError(self.library.rankwise_topk_last_error().decode())
        return values, indices


def main() -> None:
    library = load(sys.argv[1])
    for dtype in DTYPES:
        top_k = TopK(library, dtype)
        scores = torch.randn(8, 131_072, device="cuda", dtype=dtype)
        values, indices = top_k(scores, 50, sort=True)
        expected = scores.sort(descending=True, stable=True)
        assert torch.equal(values, expected.values[:, :50]) and torch.equal(indices.long(), expected.indices[:, :50])

        # The indexer of sparse attention, from a CUDA graph: 4 sequences with 2 new tokens each.
        seq_lens = torch.tensor([131_072, 70_001, 2049, 100], device="cuda", dtype=torch.int32)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            _, indices = top_k(scores, 2048, seq_lens=seq_lens, next_n=2)
        scores.normal_()
        graph.replay()
        for row, got in enumerate(indices.tolist()):
            length = int(seq_lens[row // 2]) - 1 + row % 2
            best = scores[row, :length].argsort(descending=True, stable=True)[:2048].tolist()
            assert sorted(got) == sorted(best + [-1] * (2048 - len(best)))
        print(f"{dtype}: equal to a stable sort")


if __name__ == "__main__":
    main()
