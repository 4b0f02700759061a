"""Reads a metric's (step, value) points back from what each tracker's library left on disk."""

import json
import os
from unittest import mock


def tensorboard_points(folder, key):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        (event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(key)
    ]


def swanlab_points(folder, key):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    records = map(Record.FromString, _records(DataStoreReader, folder.glob("*/*.swanlab")))
    return [(r.scalar.step, r.scalar.value.number) for r in records if r.scalar.key == key]


def wandb_points(folder, key):
    from swanlab.converter.wb.wbdatastore import WBDataStoreReader  # wandb has none in Python
    from wandb.proto.wandb_internal_pb2 import Record

    records = map(Record.FromString, _records(WBDataStoreReader, folder.glob("wandb/off*/*.wandb")))
    rows = (
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
    )
    return [(row["step"], row[key]) for row in rows if key in row]


def mlflow_points(folder, key):
    with mock.patch.dict(
        os.environ, MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true"
    ):
        from mlflow import MlflowClient

        client = MlflowClient(folder.as_uri())
        [run] = client.search_runs([found.experiment_id for found in client.search_experiments()])
        return [
            (point.step, point.value) for point in client.get_metric_history(run.info.run_id, key)
        ]


def _records(make_reader, files):
    for file in sorted(files):
        reader = make_reader()
        reader.open(file)
        yield from iter(reader.scan, None)
        reader.close()
