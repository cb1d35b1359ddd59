// The symbols of PyTorch's libraries that little_torch.py needs.

void _ZN3c105ErrorC2ENS_14SourceLocationESs(void) {}

void _ZN2at4impl22PythonTorchFunctionTLS18set_disabled_stateENS0_26TorchFunctionDisabledStateE(void) {}

#ifndef OLD
void _ZN3c104impl3cow15is_cow_data_ptrERKNS_7DataPtrE(void) {}
#endif
