"""How large a config's sizes may be. Each limit is several times what any published model has.

Time and memory grow with them before any weight is there to contradict them.
"""

from typing import Annotated

from pydantic import Field

Layers = Annotated[int, Field(gt=0, le=2**9)]
Heads = Annotated[int, Field(gt=0, le=2**10)]
HeadSize = Annotated[int, Field(gt=0, le=2**12)]
Width = Annotated[int, Field(gt=0, le=2**17)]
MlpWidth = Annotated[int, Field(gt=0, le=2**20)]
Experts = Annotated[int, Field(gt=0, le=2**11)]
Choices = Annotated[int, Field(gt=0, le=2**6)]  # of experts, for a token
Vocabulary = Annotated[int, Field(gt=0, le=2**22)]
Positions = Annotated[int, Field(gt=0, le=2**40)]
Share = Annotated[float, Field(gt=0, le=1)]
ConvolutionWidth = Annotated[int, Field(gt=0, le=2**4)]
Labels = Annotated[int, Field(le=2**16)]  # unused, but transformers names each while it opens the tokenizer
TowerFactor = Annotated[int, Field(gt=0, le=2**6)]  # a patch's side and frames, how many merge, the MLP's ratio
TowerWindow = Annotated[int, Field(gt=0, le=2**12)]
