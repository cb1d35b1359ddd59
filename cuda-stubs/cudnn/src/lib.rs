//! A simulated `libcudnn.so.9`, with what PyTorch imports for convolutions, batch norm and
//! attention. It computes nothing: an operation asks its caller for a workspace, and is one launch
//! through the simulated runtime, which must be loaded too.
//!
//! The workspaces' sizes follow the tensors' as real ones do, but are not NVIDIA's. A convolution
//! has three engines with different ones, for `cudnn.benchmark` to try. A handle holds 2 MiB.

#![allow(non_snake_case)]

/// Exports functions whose bodies give a `Status`. Names joined by `|` share a body.
macro_rules! api {
    ($($(#[$meta:meta])* fn $($name:ident)|+ ($($arg:tt)*) $body:block)*) => {
        $(api!(@each [$($name)+] ($($arg)*) $body);)*
    };
    (@each [$($name:ident)+] $args:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name $args -> i32 {
            let call = || $body;
            sim_core::ffi::finish(stringify!($name), call())
        }
    )+};
}

mod backend;
mod batch_norm;
mod descriptors;
mod handle;

use sim_core::ffi::{Error, Out};
use std::ffi::c_char;

const BAD_PARAM: Error = 2000;
const NOT_SUPPORTED: Error = 3000;
const ALLOCATION_FAILED: Error = 4004;
const EXECUTION_FAILED: Error = 5003;

/// Major, minor and patch.
const VERSION: [i32; 3] = [9, 28, 1];

#[unsafe(no_mangle)]
pub extern "C" fn cudnnGetVersion() -> usize {
    VERSION
        .iter()
        .fold(0, |version, &part| version * 100 + part as usize)
}

#[unsafe(no_mangle)]
pub extern "C" fn cudnnGetCudartVersion() -> usize {
    13020
}

#[unsafe(no_mangle)]
pub extern "C" fn cudnnGetErrorString(code: Error) -> *const c_char {
    match code {
        0 => c"CUDNN_STATUS_SUCCESS",
        NOT_SUPPORTED => c"CUDNN_STATUS_NOT_SUPPORTED on simulated GPUs; set torch.backends.cudnn.enabled = False",
        ALLOCATION_FAILED => c"CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        EXECUTION_FAILED => c"CUDNN_STATUS_EXECUTION_FAILED_CUDART",
        _ => c"CUDNN_STATUS_BAD_PARAM",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn cudnnGetLastErrorString(out: Out<c_char>, capacity: usize) {
    let _ = out.set_text("", capacity);
}

api! {
    fn cudnnGetProperty(which: u32, out: Out<i32>) {
        out.set(*VERSION.get(which as usize).ok_or(BAD_PARAM)?)
    }
}

// Recurrent layers, the CTC loss, and convolutions by the API before version 8.
sim_core::not_simulated! { NOT_SUPPORTED =>
    cudnnCreateRNNDescriptor cudnnDestroyRNNDescriptor cudnnSetRNNDescriptor_v8
    cudnnCreateRNNDataDescriptor cudnnDestroyRNNDataDescriptor cudnnSetRNNDataDescriptor
    cudnnGetRNNTempSpaceSizes cudnnGetRNNWeightParams cudnnGetRNNWeightSpaceSize
    cudnnRNNForward cudnnRNNBackwardData_v8 cudnnRNNBackwardWeights_v8
    cudnnCreateDropoutDescriptor cudnnDestroyDropoutDescriptor cudnnSetDropoutDescriptor
    cudnnRestoreDropoutDescriptor cudnnDropoutGetStatesSize
    cudnnCreateCTCLossDescriptor cudnnDestroyCTCLossDescriptor cudnnSetCTCLossDescriptorEx
    cudnnSetCTCLossDescriptor_v9 cudnnGetCTCLossWorkspaceSize cudnnGetCTCLossWorkspaceSize_v8
    cudnnCTCLoss cudnnCTCLoss_v8
    cudnnCreateConvolutionDescriptor cudnnDestroyConvolutionDescriptor cudnnSetConvolutionNdDescriptor
    cudnnSetConvolutionGroupCount cudnnSetConvolutionMathType
    cudnnCreateFilterDescriptor cudnnDestroyFilterDescriptor cudnnSetFilterNdDescriptor
    cudnnGetFilterNdDescriptor cudnnGetTensorNdDescriptor
    cudnnCreateActivationDescriptor cudnnDestroyActivationDescriptor cudnnSetActivationDescriptor
    cudnnCreatePoolingDescriptor cudnnSetPooling2dDescriptor cudnnPoolingForward
    cudnnConvolutionForward cudnnConvolutionBackwardData cudnnConvolutionBackwardFilter
    cudnnConvolutionBiasActivationForward
    cudnnFindConvolutionForwardAlgorithmEx cudnnGetConvolutionForwardAlgorithm_v7
    cudnnFindConvolutionBackwardDataAlgorithmEx cudnnGetConvolutionBackwardDataAlgorithm_v7
    cudnnFindConvolutionBackwardFilterAlgorithmEx cudnnGetConvolutionBackwardFilterAlgorithm_v7
    cudnnGetConvolutionForwardWorkspaceSize cudnnGetConvolutionBackwardDataWorkspaceSize
    cudnnGetConvolutionBackwardFilterWorkspaceSize
}
