"""Runs a command, and prints where its CUDA kernels spent their time, by name.

    python tools/kernel_times.py flatmul bench model --model random:27b --context 0 --rows 1 --prompt 4096

Launches overlap, so a kernel is charged from its start or from the end of the one before, whichever is later.
Those in recordings are listed apart: a prompt's launches are in none, but for its last piece.

It needs a C compiler, CUDA's headers and CUPTI, from the toolkit or from PyTorch's packages.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

# The driver loads this into the command's process.
TRACER = r"""
#include <cupti_activity.h>
#include <stdio.h>
#include <stdlib.h>

static FILE* file;

static void requested(uint8_t** buffer, size_t* size, size_t* records) {
  *size = 32 << 20, *buffer = aligned_alloc(8, *size), *records = 0;
}

static void completed(CUcontext context, uint32_t stream, uint8_t* buffer, size_t size, size_t used) {
  CUpti_Activity* record = NULL;
  while (cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS) {
    if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
    const CUpti_ActivityKernel9* k = (const void*)record;
    fprintf(file, "%lu %lu %u %s\n", k->end, k->start, k->graphId, k->name);
  }
  free(buffer);
}

static void finish(void) { cuptiActivityFlushAll(1), fflush(file); }

int InitializeInjection(void) {
  file = fopen(getenv("KERNEL_TIMES_FILE"), "w");
  return file && !atexit(finish) && cuptiActivityRegisterCallbacks(requested, completed) == CUPTI_SUCCESS &&
         cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS;
}
"""


def find(name: str) -> Path:
    folders = [
        *(Path(folder, "nvidia") for folder in sys.path),
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")),
    ]
    found = next((path for folder in folders for path in sorted(folder.rglob(name))), None)
    return found or sys.exit(f"error: {name} was not found; set CUDA_HOME")


def trace(command: list[str], folder: Path) -> list[str]:
    """A line for each kernel that the command ran."""
    source, tracer, times = folder / "tracer.c", folder / "tracer.so", folder / "times.txt"
    source.write_text(TRACER)
    times.touch()
    library = find("libcupti.so.*")
    headers = [f"-I{find(name).parent}" for name in ("cupti_activity.h", "cuda.h")]
    headers.append(f"-I{find('crt/host_defines.h').parents[1]}")
    flags = ["-shared", "-fPIC", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", *flags, *headers, source, library, "-o", tracer], check=True)
    variables = {"CUDA_INJECTION64_PATH": str(tracer), "KERNEL_TIMES_FILE": str(times)}
    subprocess.run(command, env=os.environ | variables, check=True)
    return times.read_text().splitlines()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        fields = map(str.split, trace(sys.argv[1:], Path(folder)))
    kernels = sorted((int(end), int(start), graph != "0", name) for end, start, graph, name in fields)
    for title, is_wanted in [("outside recordings", False), ("in recordings", True)]:
        nanoseconds, launches, last_end = Counter[str](), Counter[str](), 0
        for end, start, is_recorded, name in kernels:
            if is_recorded == is_wanted:
                nanoseconds[name] += end - max(start, last_end)
                launches[name] += 1
            last_end = end
        total = nanoseconds.total()
        print(f"{title}: {total / 1e6:.1f} ms in {launches.total()} launches")
        for name, time in nanoseconds.most_common():
            print(f"{time / total:8.1%} {launches[name]:8} x {time / launches[name] / 1e3:8.2f} us  {name}")


if __name__ == "__main__":
    main()
