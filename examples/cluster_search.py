"""Run a hyperparameter search on a Dask cluster. Each fit runs on one worker, which needs deltaprop installed."""

from argparse import ArgumentParser

from distributed import Client
from joblib import parallel_config
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV

import deltaprop as dp

GRID = {"hidden_layer_sizes": [(32,), (64, 64)], "learning_rate_init": [0.003, 0.01], "alpha": [0.0001, 0.1]}


def run_search() -> GridSearchCV:
    """Run an ordinary `GridSearchCV`. The caller's joblib backend determines where the fits run."""
    pixels, digits = load_digits(return_X_y=True)
    # The search keeps every core busy, so a fit takes one thread.
    model = dp.MLPClassifier(early_stopping=True, random_state=0, n_jobs=1)
    return GridSearchCV(model, GRID, cv=3, n_jobs=-1, error_score="raise").fit(pixels / 16, digits)


def connect_client(scheduler: str | None) -> Client:
    """Connect to `scheduler`, or start a LocalCluster on the loopback interface."""
    if scheduler:
        return Client(scheduler)
    return Client(host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=1)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scheduler", nargs="?", help="such as tcp://127.0.0.1:8786 (default: start two local workers)")
    with connect_client(parser.parse_args().scheduler), parallel_config("dask"):
        search = run_search()
    print("accuracy  parameters")
    for accuracy, parameters in zip(search.cv_results_["mean_test_score"], search.cv_results_["params"], strict=True):
        print(f"{accuracy:8.6f}  {parameters}")
    print(f"Best: {search.best_params_}")


if __name__ == "__main__":
    main()
