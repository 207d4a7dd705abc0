"""What every format promises in an object store."""

import pickle

import pytest
from helpers import assert_same, everything

from robofeed.collate import WindowCollator
from robofeed.datamodules import detect


class RemoteContract:
    def test_a_bucket_gives_the_batches_of_the_disk_and_a_later_start_fetches_nothing(
        self, root, s3
    ):
        url, options = s3.upload(root), {"collate": WindowCollator(2, 3), "batch_size": 8}
        local = self.module(root, **options)
        remote = self.module(url, storage_options=s3.options, **options)
        assert detect(url, s3.options) == self.name
        assert remote.episodes == local.episodes
        assert remote.table.equals(local.table)
        for stage in ("train_dataloader", "predict_dataloader"):
            assert_same(list(getattr(remote, stage)()), list(getattr(local, stage)()))
        assert remote.state_dict() == local.state_dict()
        assert s3.bytes_of() > 0
        s3.served.clear()
        again = self.module(url, storage_options=s3.options, **options)
        assert_same(everything(again.predict_dataloader()), everything(local.predict_dataloader()))
        assert s3.served == []

    @pytest.mark.parametrize("way", ["forked", "pickled"])
    def test_a_worker_fetches_what_is_gone_with_a_client_of_its_own(
        self, root, s3, way, empty_fetched
    ):
        expected = everything(self.module(root).predict_dataloader())
        options = {"storage_options": s3.options, "num_workers": int(way == "forked")}
        loader = self.module(s3.upload(root), **options).predict_dataloader()
        empty_fetched()
        if way == "pickled":
            samples = pickle.loads(pickle.dumps(loader.dataset))
            loader = [samples[request] for request in loader.sampler]
        assert_same(everything(loader), expected)
