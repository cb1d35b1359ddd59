//! Batch norm and grid sampling, which have calls of their own and plain tensor descriptors.

use crate::descriptors::{DATA_TYPE, DIMENSIONS, Descriptor, TENSOR, with_descriptors};
use crate::handle;
use sim_core::ffi::{In, Out, Status};

/// Training keeps partial sums: so many for each channel's scale.
const PARTIAL_SUMS: u64 = 64;

fn workspace(scale: u64) -> Status<u64> {
    with_descriptors(|all| Ok(all.get(scale)?.tensor_bytes() * PARTIAL_SUMS))
}

api! {
    fn cudnnCreateTensorDescriptor | cudnnCreateSpatialTransformerDescriptor(out: Out<u64>) {
        with_descriptors(|all| out.set(all.insert(Descriptor::new(TENSOR))))
    }

    fn cudnnDestroyTensorDescriptor | cudnnDestroySpatialTransformerDescriptor(handle: u64) {
        with_descriptors(|all| all.remove(handle))
    }

    fn cudnnSetTensorNdDescriptor(handle: u64, data_type: u32, count: u32, sides: In<u32>) {
        let sides = (0..count as usize).map(|index| sides.get_at(index).map(u64::from));
        with_descriptors(|all| {
            let tensor = all.get_mut(handle)?;
            tensor.set(DATA_TYPE, vec![data_type.into()]);
            tensor.set(DIMENSIONS, sides.collect::<Status<_>>()?);
            Ok(())
        })
    }

    fn cudnnSetSpatialTransformerNdDescriptor(handle: u64) {
        with_descriptors(|all| all.get(handle).map(drop))
    }

    fn cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
        _handle: u64, _mode: i32, _operations: i32, _x: u64, _z: u64, _y: u64, scale: u64, _activation: u64, out: Out<u64>
    ) {
        out.set(workspace(scale)?)
    }

    fn cudnnGetBatchNormalizationBackwardExWorkspaceSize(
        _handle: u64, _mode: i32, _operations: i32, _x: u64, _y: u64, _dy: u64, _dz: u64, _dx: u64, scale: u64,
        _activation: u64, out: Out<u64>
    ) {
        out.set(workspace(scale)?)
    }

    /// Only a fused activation reserves space, and PyTorch fuses none.
    fn cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
        _handle: u64, _mode: i32, _operations: i32, _activation: u64, _x: u64, out: Out<u64>
    ) {
        out.set(0)
    }

    fn cudnnBatchNormalizationForwardTrainingEx | cudnnBatchNormalizationForwardInference
        | cudnnBatchNormalizationBackwardEx | cudnnSpatialTfGridGeneratorForward
        | cudnnSpatialTfGridGeneratorBackward | cudnnSpatialTfSamplerForward
        | cudnnSpatialTfSamplerBackward(handle: u64) {
        handle::launch(handle)
    }
}
