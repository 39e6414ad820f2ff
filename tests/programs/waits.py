"""Ways to block for ever. Each prints what the detail of its wait must hold, and then blocks."""

import asyncio
import ctypes
import fcntl
import getpass
import multiprocessing
import os
import select
import socket
import subprocess
import sys
import termios
import threading
import time


def expect(*words):
    print(*words, sep="\t", flush=True)


def silent_server():
    server = socket.create_server(("127.0.0.1", 0))
    expect("socket", f"127.0.0.1:{server.getsockname()[1]}")
    return server


def socket_read():
    server = silent_server()
    socket.create_connection(server.getsockname()).recv(1)


def socket_with_a_timeout():
    server = silent_server()
    socket.create_connection(server.getsockname(), timeout=600).recv(1)


def socket_in_an_event_loop():
    async def read(server):
        reader, _writer = await asyncio.open_connection(*server.getsockname())
        await reader.read(1)

    asyncio.run(read(silent_server()))


def local_socket():
    ours, theirs = socket.socketpair()
    child = subprocess.Popen(["sleep", "600"], stdin=theirs)
    theirs.close()
    expect("socket", f"pid {child.pid} (sleep)")
    ours.recv(1)


def pipe():
    child = subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE)
    expect("pipe", f"held by pid {child.pid} (sleep)")
    select.select([child.stdout], [], [])


def own_pipe():
    expect("pipe", f"itself (pid {os.getpid()})")
    os.read(os.pipe()[0], 1)


def named_pipe():
    os.mkfifo("batches")
    expect("pipe", os.path.abspath("batches"))
    os.open("batches", os.O_RDONLY)


def terminal_as_stdin():
    terminal = os.openpty()[1]
    os.dup2(terminal, 0)
    return os.ttyname(terminal)


def prompt():
    expect("input", f"its terminal ({terminal_as_stdin()})")
    input()


def prompt_with_a_timeout():
    expect("input", f"its terminal ({terminal_as_stdin()})")
    select.select([sys.stdin], [], [], 600)


def password():
    terminal_as_stdin()
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    expect("input", "its terminal (/dev/tty)")
    getpass.getpass()


def stdin_is_a_pipe():
    child = subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE)
    os.dup2(child.stdout.fileno(), 0)
    expect("input", f"stdin, a pipe (the other end is held by pid {child.pid} (sleep))")
    sys.stdin.readline()


def scanf_from_a_socket():
    ours, _theirs = socket.socketpair()
    os.dup2(ours.fileno(), 0)
    expect("input", "stdin, a socket")
    ctypes.CDLL(None).scanf(b"%*d")


def socket_with_the_number_of_stdin():
    server = silent_server()
    os.dup2(socket.create_connection(server.getsockname()).detach(), 0, inheritable=False)
    os.read(0, 1)


def unread_terminal():
    name = terminal_as_stdin()
    expect("output", name)
    while True:
        os.write(0, bytes(4096))


def locked_by_a_child(lock):
    if not (child := os.fork()):
        lock(os.open("cache.lock", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)
        os.mkdir("taken")
        time.sleep(600)
    while not os.path.exists("taken"):
        pass
    return f"{os.path.abspath('cache.lock')}, held by pid {child} "


def flock(lock=fcntl.flock):
    expect("lock", locked_by_a_child(lock))
    lock(os.open("cache.lock", os.O_RDWR), fcntl.LOCK_EX)


def record_lock():
    flock(fcntl.lockf)


def thread_at_a_lock():
    expect("futex", locked_by_a_child(fcntl.flock))
    descriptor = os.open("cache.lock", os.O_RDWR)
    thread = threading.Thread(target=fcntl.flock, args=(descriptor, fcntl.LOCK_EX))
    thread.start()
    thread.join()


def child():
    _other, awaited = (subprocess.Popen(["sleep", "600"]) for _ in range(2))
    expect("child", f"child with pid {awaited.pid} (sleep)")
    awaited.wait()


def pool():
    with multiprocessing.get_context("fork").Pool(3) as workers:
        result = workers.apply_async(sleep_in_a_worker)
        result.get()


def sleep_in_a_worker():
    expect("child", f"child with pid {os.getpid()} ")
    time.sleep(600)


def event():
    expect("futex", "of its own threads")
    threading.Event().wait()


def event_with_a_timeout():
    expect("futex", "of its own threads")
    threading.Event().wait(600)


def sleep():
    expect("sleep", "for up to ")
    time.sleep(600)


def sleep_in_c():
    expect("sleep", "for up to ")
    ctypes.CDLL(None).sleep(600)


def polling_loop():
    expect("sleep", "under a second")
    while not os.path.exists("never"):
        time.sleep(0.1)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
