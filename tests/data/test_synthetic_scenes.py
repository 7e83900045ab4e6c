"""The synthetic scenes' annotations, read by pycocotools, against their pixels."""

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask
from pycocotools.coco import COCO
from scipy.ndimage import binary_dilation, binary_erosion

from vlp import InputError
from vlp.data.synthetic_scenes import write_scenes


def test_masks_are_disjoint_and_cover_the_shapes_and_boxes_are_tight(tmp_path):
    write_scenes(folder := tmp_path / "scenes", train=25, val=25)
    truth = COCO(folder / "val.json")
    for number, image in truth.imgs.items():
        objects = truth.imgToAnns[number]
        masks = np.stack([truth.annToMask(each) for each in objects])
        assert 2 <= len(objects) <= 4 and masks.sum(0).max() == 1
        is_bright = np.asarray(Image.open(folder / "images" / image["file_name"])).max(2) > 110
        assert is_bright[binary_erosion(masks.any(0))].all()
        assert not is_bright[~binary_dilation(masks.any(0))].any()
        for each in objects:
            runs = truth.annToRLE(each)
            assert (each["bbox"], each["area"]) == (mask.toBbox(runs).tolist(), mask.area(runs))
    assert len({path.read_bytes() for path in folder.glob("images/*")}) == 50


def test_a_folder_with_other_things_is_left_alone(tmp_path):
    write_scenes(tmp_path / "scenes", 1, 1)
    write_scenes(tmp_path / "scenes", 1, 1)
    for folder, cause in ((tmp_path / "scenes", "another number"), (tmp_path, "holds no scenes")):
        with pytest.raises(InputError, match=cause):
            write_scenes(folder, 2, 1)
