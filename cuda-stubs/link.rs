// The build script of every simulated library.
//
// Each is built as `libsim_*.so`, so that nothing in `target/release` passes for NVIDIA's, but
// carries the real soname. `-Bsymbolic` keeps its own function addresses from resolving to a
// preloaded library's, as in the real driver.

fn main() {
    let soname = match env!("CARGO_PKG_NAME") {
        "sim-driver" => "libcuda.so.1",
        "sim-nvml" => "libnvidia-ml.so.1",
        "sim-runtime" => "libcudart.so.13",
        "sim-cublas" => "libcublas.so.13",
        "sim-cublaslt" => "libcublasLt.so.13",
        "sim-cudnn" => "libcudnn.so.9",
        "sim-nccl" => "libnccl.so.2",
        other => panic!("no soname is known for {other}"),
    };
    println!("cargo::rerun-if-changed=../link.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
