"""The stream that uploaded a batch gets its memory back while another still reads it."""

import torch

side, main = torch.cuda.Stream(), torch.cuda.current_stream()
result = torch.zeros(4).cuda()
for chunk in torch.randn(3, 4).pin_memory():
    with torch.cuda.stream(side):
        batch = chunk.cuda(non_blocking=True)  # origin inexact: freed-while-in-use
    main.wait_stream(side)
    #: main.wait_stream(side); batch.record_stream(main)
    result += batch  # site
