"""Exchange with the real torch, where its kernels run."""

import contextlib

import numpy as np
import pytest
from interop.exchange import VALUES, ExchangeOnStreams

import cudaly

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("this torch cannot use CUDA", allow_module_level=True)


class TestExchange(ExchangeOnStreams):
    from_dlpack = staticmethod(torch.from_dlpack)

    def upload(self, values):
        return torch.from_numpy(values).cuda()

    def download(self, tensor):
        return tensor.cpu().numpy()

    def address(self, tensor):
        return tensor.data_ptr()

    @contextlib.contextmanager
    def on_new_stream(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            yield torch.cuda.current_stream().cuda_stream

    def test_bfloat16_passes_both_ways(self):
        values = VALUES.astype(pytest.importorskip("ml_dtypes").bfloat16)
        ours = cudaly.asarray(self.upload(VALUES).bfloat16())
        np.testing.assert_array_equal(ours.to_numpy(), values, strict=True)
        np.testing.assert_array_equal(self.download(torch.from_dlpack(ours).float()), VALUES)

    def test_they_take_our_array_interface(self):
        ours = cudaly.to_device(VALUES)
        cudaly.synchronize()  # not every version of torch heeds the interface's stream
        tensor = torch.as_tensor(ours, device="cuda")
        assert (tensor.data_ptr(), tensor.tolist()) == (ours.ptr, VALUES.tolist())

    def test_their_pinned_tensor_is_host_memory(self):
        pinned = torch.from_numpy(VALUES).pin_memory()
        with pytest.raises(TypeError, match="to_device"):
            cudaly.asarray(pinned)
        np.testing.assert_array_equal(cudaly.to_device(pinned.numpy()).to_numpy(), VALUES)
