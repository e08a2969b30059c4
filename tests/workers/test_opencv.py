import subprocess
import sys

FORKED_TRAINER = """
import multiprocessing, os, signal
import cv2, numpy as np
import feedline as fl

def blurred(index):
    return int(cv2.GaussianBlur(np.full((1024, 1024), index, np.uint8), (9, 9), 0)[0, 0])

multiprocessing.set_start_method("fork")
cv2.setNumThreads(4)
blurred(0)
if not (pid := os.fork()):
    signal.alarm(30)
    with fl.DataLoader(fl.pipe(range(4)).map(blurred), None, num_workers=2) as loader:
        assert list(loader) == [0, 1, 2, 3]
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
"""


def test_a_trainer_forked_after_opencv_started_its_threads_starts_workers():
    done = subprocess.run([sys.executable, "-c", FORKED_TRAINER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
