use std::ffi::CStr;
use std::io::Write;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};

use cudarc::driver::{result, sys};
use rankwise_kernels::cuda::Buffer;

use super::*;

fn last_error() -> String {
    // SAFETY: the text lasts until this thread's next failure.
    unsafe { CStr::from_ptr(rankwise_topk_last_error()) }.to_str().unwrap().to_owned()
}

#[test]
fn bad_arguments_fail_with_a_message() {
    assert!(rankwise_topk_create(0, 7).is_none());
    assert!(last_error().contains("dtype is 7"));
    assert!(rankwise_topk_create(-1, 0).is_none());
    assert!(last_error().contains("device is -1"));
    for (rows, message) in [(-3, "rows is -3"), (1, "the handle is NULL")] {
        let (to, stream) = (null_mut(), null_mut());
        // SAFETY: without a handle nothing is queued.
        let status =
            unsafe { rankwise_topk_run(None, null(), rows, 8, 8, 2, null(), 1, null(), 0, to, null_mut(), stream) };
        assert_eq!(status, -1);
        assert!(last_error().contains(message));
    }
    rankwise_topk_destroy(None);
}

/// A Rust type that crosses the interface.
trait CType {
    const NAME: &'static str;
}

macro_rules! c_types {
    ($($type:ty => $name:literal,)*) => {$(
        impl CType for $type {
            const NAME: &'static str = $name;
        }
    )*};
}

c_types! {
    () => "void",
    i32 => "int32_t",
    i64 => "int64_t",
    *const c_char => "const char*",
    *const c_void => "const void*",
    *mut c_void => "void*",
    *const i32 => "const int32_t*",
    *mut i32 => "int32_t*",
    Option<&Handle> => "const rankwise_topk*",
    Option<Box<Handle>> => "rankwise_topk*",
}

/// C that compiles only if the header declares `$function` with its Rust types, which take one letter each.
macro_rules! agreement {
    ($function:ident $($argument:ident)*) => {{
        fn c_type<R: CType, $($argument: CType),*>(_: unsafe extern "C" fn($($argument),*) -> R) -> String {
            let arguments: &[&str] = &[$($argument::NAME),*];
            format!("{} (*)({})", R::NAME, if arguments.is_empty() { "void".into() } else { arguments.join(", ") })
        }
        let (name, c_type) = (stringify!($function), c_type($function));
        format!("_Static_assert(_Generic({name}, {c_type}: 1, default: 0), \"{name} is {c_type} in Rust\");")
    }};
}

#[test]
fn the_header_declares_the_rust_signatures() {
    let mut source = vec![
        include_str!("../include/rankwise_topk.h").to_owned(),
        agreement!(rankwise_topk_create A B),
        agreement!(rankwise_topk_run A B C D E F G H I J K L M),
        agreement!(rankwise_topk_destroy A),
        agreement!(rankwise_topk_last_error),
    ];
    source.extend(DTYPES.iter().enumerate().map(|(code, dtype)| {
        format!("_Static_assert(RANKWISE_TOPK_{} == {code}, \"the code of {dtype}\");", dtype.name().to_uppercase())
    }));
    let mut compiler = Command::new("cc");
    compiler.args(["-std=c11", "-pedantic", "-Wall", "-Werror", "-fsyntax-only", "-xc", "-"]);
    let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
    writeln!(compiler.stdin.take().unwrap(), "{}", source.join("\n")).unwrap();
    assert!(compiler.wait().unwrap().success());
}

#[test]
#[ignore = "needs a GPU"]
fn a_handle_selects_and_leaves_the_callers_context() {
    let stream = Stream::new(&Device::open(0).unwrap()).unwrap();
    // Two rows of 4 scores, 5 apart. The second uses its first 3.
    let scores = Buffer::from_slice(&stream, &[1f32, 7.0, 3.0, 7.0, 99.0, -2.0, -1.0, -3.0, 99.0]).unwrap();
    let [seq_lens, row_k] = [[4, 3], [3, 2]].map(|array| Buffer::<i32>::from_slice(&stream, &array).unwrap());
    let mut other = null_mut();
    // SAFETY: the device came from the driver, and null asks for the default parameters.
    unsafe { sys::cuCtxCreate_v4(&mut other, null_mut(), 0, result::device::get(0).unwrap()) }.result().unwrap();
    // SAFETY: the new context was pushed. Left there, it would keep the thread from ever having none.
    unsafe { sys::cuCtxPopCurrent_v2(&mut other) }.result().unwrap();

    for context in [None, Some(other)] {
        stream.device().bind().unwrap();
        let (indices, values) =
            (Buffer::<i32>::zeroed(&stream, 6).unwrap(), Buffer::<f32>::zeroed(&stream, 6).unwrap());
        // SAFETY: the context is null or live.
        unsafe { result::ctx::set_current(context.unwrap_or(null_mut())) }.unwrap();
        let is_kept = || result::ctx::get_current().unwrap() == context;
        let handle = rankwise_topk_create(0, 0);
        assert!(handle.is_some() && is_kept(), "{}", last_error());
        // SAFETY: the arrays have the sizes of the call, and outlive the handle, whose end waits for it.
        let run = |indices: u64| unsafe {
            let [scores, values] = [&scores, &values].map(|buffer| buffer.ptr().address() as *mut c_void);
            let [seq_lens, row_k] = [&seq_lens, &row_k].map(|buffer| buffer.ptr().address() as *const i32);
            let (handle, indices, stream) = (handle.as_deref(), indices as *mut i32, stream.raw().cast());
            rankwise_topk_run(handle, scores, 2, 4, 5, 3, seq_lens, 1, row_k, 1, indices, values, stream)
        };
        assert!(run(indices.ptr().address() + 1) == -1 && is_kept());
        assert!(last_error().contains("indices is not aligned"));
        assert!(run(indices.ptr().address()) == 0 && is_kept(), "{}", last_error());
        rankwise_topk_destroy(handle);
        assert!(is_kept());

        stream.device().bind().unwrap();
        assert_eq!(indices.to_vec(&stream).unwrap(), [1, 3, 2, 1, 0, -1]);
        assert_eq!(values.to_vec(&stream).unwrap(), [7.0, 7.0, 3.0, -1.0, -2.0, f32::NEG_INFINITY]);
    }
    // SAFETY: the context is ours, and holds nothing.
    unsafe { sys::cuCtxDestroy_v2(other) }.result().unwrap();
}
