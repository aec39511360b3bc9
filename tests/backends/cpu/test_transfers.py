import sys

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="Requires mprotect.")
def test_array_between_guard_pages_is_read_without_a_crash(run_python):
    script = """
        import ctypes, mmap
        import numpy as np
        import deltaprop as dp

        size = mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, 3 * size), np.uint8)
        for guard_page in pages, pages[2 * size :]:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard_page.ctypes.data), ctypes.c_size_t(size), 0) == 0
        for dtype in "u1", "f2", "f4", "f8":
            page = pages[size : 2 * size].view(dtype)
            page[:] = np.arange(len(page)) % 2
            for columns in 1, 3, 17, 33:
                for x in page[: 5 * columns].reshape(5, -1), page[-5 * columns :].reshape(5, -1):
                    for view in x, x[::-1, ::-1]:
                        net = dp.Network([columns, 2], seed=0)
                        assert (net.predict(view) == net.predict(view.copy())).all()
                        net.fit(view, page[-5:], batch_size=2, epochs=1)
        print("ok")
    """
    assert run_python(script) == "ok\n"
