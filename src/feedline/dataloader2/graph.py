"""Looking at, rewriting and setting up the graph of a pipe."""

from feedline.dataloader2._graph import (
    DataPipe,
    DataPipeGraph,
    find_dps,
    get_all_graph_pipes,
    list_dps,
    remove_dp,
    replace_dp,
    traverse_dps,
)
from feedline.dataloader2._settings import (
    apply_random_seed,
    apply_sharding,
    apply_shuffle_settings,
    set_datapipes_seed,
    set_graph_random_seed,
)

__all__ = [
    "DataPipe",
    "DataPipeGraph",
    "apply_random_seed",
    "apply_sharding",
    "apply_shuffle_settings",
    "find_dps",
    "get_all_graph_pipes",
    "list_dps",
    "remove_dp",
    "replace_dp",
    "set_datapipes_seed",
    "set_graph_random_seed",
    "traverse_dps",
]
