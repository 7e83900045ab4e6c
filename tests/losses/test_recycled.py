import torch

from vlp.losses.recycled import large_empty


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    like = torch.zeros(())
    first = large_empty(like, 31, 7).fill_(1)
    address, view = first.data_ptr(), first.detach()[3:]
    del first
    second = large_empty(like, 31, 7).fill_(2)
    assert view.eq(1).all()
    del view
    assert large_empty(like, 31, 7).data_ptr() == address != second.data_ptr()
