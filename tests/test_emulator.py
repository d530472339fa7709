"""The emulator itself: what it would hide if it were wrong."""

import pytest
import torch

from difflab.compiler.cuda.arguments import Header
from difflab.compiler.cuda.driver import Launch
from difflab.compiler.cuda.kernels import kernel_source
from tests.emulator.driver import EmulatedDriver

# After a `Run` and a barrier's counter come a number for each thread, and then the real thread of each block.
KERNELS = """
extern "C" unsigned long pthread_self();

extern "C" __global__ void rotate(Run* run, int rounds, int, int) {
    i64* numbers = (i64*)(run + 1) + 1;
    numbers[threads_in_row() + blockIdx.x] = pthread_self();
    for (int round = 0; round < rounds; ++round) {
        const i64 next = numbers[(thread_in_row() + 1) % threads_in_row()];
        barrier(run);
        numbers[thread_in_row()] = next;
        barrier(run);
    }
}
"""


@pytest.mark.parametrize("block", [1, 2, 4])
def test_blocks_meet_at_a_barrier_as_real_threads_and_in_turns(block):
    driver, table = EmulatedDriver(), torch.zeros(len(Header._fields) + 1 + 3 * block + 3, dtype=torch.int64)
    numbers, real_threads = table[-3 * block - 3 : -3], table[-3:]
    kernel = driver.load(kernel_source([]).text + KERNELS, "rotate")
    numbers.copy_(torch.arange(3 * block))
    counts = []
    for launches in range(1, 19):
        driver.launch([Launch(kernel, (3, 1), block, (table.data_ptr(), 5, 0, 0), is_cooperative=True)])
        assert torch.equal(numbers, torch.arange(3 * block).roll(-5 * launches))
        counts.append(len(real_threads.unique()))
    assert counts == [3] * 9 + [1] * 7 + [3, 1]
