"""Child processes that run functions, so that a CUDA error or a crash costs only one call."""

import concurrent.futures
import multiprocessing
import os
import queue
import time

CALL_TIMEOUT_SECONDS = 90


def _serve_calls(connection, environment):
    os.environ |= environment
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:
            connection.send((None, repr(error)[:1000]))


class Worker:
    """One child process. It starts with the first call, and again after it is closed."""

    def __init__(self, **environment):
        self.process, self.environment = None, environment

    def call(self, deadline, function, *arguments):
        """Returns (result, None), or (None, a description of the failure)."""
        if time.time() >= deadline:
            return None, "not run before the deadline"
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, child_connection = context.Pipe()
            self.process = context.Process(
                target=_serve_calls, args=[child_connection, self.environment], daemon=True
            )
            self.process.start()
            child_connection.close()
        self.connection.send((function, arguments))
        result, failure = None, "timeout"
        if self.connection.poll(min(CALL_TIMEOUT_SECONDS, deadline - time.time())):
            try:
                result, failure = self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join()
                failure = f"the worker exited with status {self.process.exitcode}"
        if failure:  # after a CUDA error, every later call in that process would fail
            self.close()
        return result, failure

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


class WorkerPool:
    def __init__(self, process_count, **environment):
        self.workers = [Worker(**environment) for _ in range(process_count)]

    def map_items(self, function, items):
        """Returns `function(worker, item)` for each item. Each call has a worker to itself."""
        idle_workers = queue.SimpleQueue()
        for worker in self.workers:
            idle_workers.put(worker)

        def run_item(item):
            worker = idle_workers.get()
            try:
                return function(worker, item)
            finally:
                idle_workers.put(worker)

        with concurrent.futures.ThreadPoolExecutor(len(self.workers)) as executor:
            return list(executor.map(run_item, items))

    def close(self):
        for worker in self.workers:
            worker.close()
