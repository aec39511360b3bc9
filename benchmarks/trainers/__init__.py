"""One trainer for each library, named by import path so that a process imports only the library that it times."""

DELTAPROP_TRAINER = f"{__name__}.with_deltaprop:DeltapropTrainer"
PEERS = {
    "sklearn": f"{__name__}.with_sklearn:SklearnTrainer",
    "torch": f"{__name__}.with_torch:EagerTrainer",
    "torch.compile": f"{__name__}.with_torch:CompiledTrainer",
    "jax": f"{__name__}.with_jax:JaxTrainer",
}
