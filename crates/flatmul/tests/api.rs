//! The public API, item by item. A rename or a changed signature stops this from compiling. Add lines; never
//! change or remove one.

#![allow(clippy::type_complexity)]

use std::borrow::Cow;
use std::ffi::c_void;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use flatmul::*;

/// Each `path: type` holds an item to its signature.
macro_rules! signatures {
    ($($item:expr => $signature:ty;)*) => { $(let _: $signature = $item;)* };
}

/// Each `Type: bounds` holds a type to its traits.
macro_rules! traits {
    ($($($type:ty),+ => [$($bounds:tt)+];)*) => {$({
        fn holds<T: $($bounds)+>() {}
        $(holds::<$type>();)+
    })*};
}

struct Inline;

impl ThreadPool for Inline {
    fn threads(&self) -> usize {
        1
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        job()
    }
}

fn _devices() {
    signatures! {
        [DeviceId::Auto, DeviceId::Cpu, DeviceId::Cuda(0usize), DeviceId::Wgpu] => [DeviceId; 4];
        DeviceId::candidates => fn() -> Vec<DeviceId>;
        Device::open => fn(DeviceId) -> Result<Device>;
        Device::builder => fn(DeviceId) -> DeviceBuilder;
        Device::id => fn(&Device) -> DeviceId;
        Device::name => fn(&Device) -> String;
        Device::fallback_reason => fn(&Device) -> Option<&Error>;
        Device::synchronize => fn(&Device) -> Result<()>;
        Device::take_status => fn(&Device) -> Result<Status>;
        Status::is_ok => fn(Status) -> bool;
        Status::bad_index => fn(Status) -> bool;
        DeviceBuilder::threads => fn(DeviceBuilder, usize) -> DeviceBuilder;
        DeviceBuilder::thread_pool => fn(DeviceBuilder, Arc<dyn ThreadPool>) -> DeviceBuilder;
        DeviceBuilder::dependent_launch => fn(DeviceBuilder, bool) -> DeviceBuilder;
        DeviceBuilder::cuda_context => unsafe fn(DeviceBuilder, *mut c_void) -> DeviceBuilder;
        DeviceBuilder::cuda_stream => unsafe fn(DeviceBuilder, *mut c_void) -> DeviceBuilder;
        DeviceBuilder::open => fn(DeviceBuilder) -> Result<Device>;
        Error::kind => fn(&Error) -> ErrorKind;
        [ErrorKind::Shape, ErrorKind::DType, ErrorKind::Argument, ErrorKind::Placement] => [ErrorKind; 4];
        [ErrorKind::Unsupported, ErrorKind::OutOfMemory, ErrorKind::Unavailable] => [ErrorKind; 3];
        ErrorKind::Device => ErrorKind;
    }
}

fn _arrays<'a>(_: &'a ()) {
    signatures! {
        [DType::F32, DType::F16, DType::BF16, DType::U32, DType::U8] => [DType; 5];
        DType::size => fn(DType) -> usize;
        DType::is_float => fn(DType) -> bool;
        <f32 as Element>::DTYPE => DType;
        Device::zeros => fn(&Device, DType, &[usize]) -> Result<Buffer>;
        Device::upload => fn(&Device, View<'_>) -> Result<Buffer>;
        Buffer::from_raw => unsafe fn(&Device, *mut c_void, DType, &[usize]) -> Result<Buffer>;
        Buffer::dtype => fn(&Buffer) -> DType;
        Buffer::shape => fn(&Buffer) -> &[usize];
        Buffer::view => fn(&Buffer) -> View<'_>;
        Buffer::view_mut => fn(&mut Buffer) -> ViewMut<'_>;
        View::from_slice => fn(&'a [f32], &[usize]) -> Result<View<'a>>;
        View::from_bytes => fn(&'a [u8], DType, &[usize]) -> Result<View<'a>>;
        View::from_raw => unsafe fn(&'a Device, *const c_void, DType, &[usize], &[usize]) -> Result<View<'a>>;
        View::read => fn(&View<'a>, &mut [f32]) -> Result<()>;
        View::to_vec => fn(&View<'a>) -> Result<Vec<f32>>;
        View::bytes => fn(&View<'a>) -> Result<Cow<'a, [u8]>>;
        ViewMut::from_slice => fn(&'a mut [f32], &[usize]) -> Result<ViewMut<'a>>;
        ViewMut::from_raw => unsafe fn(&'a Device, *mut c_void, DType, &[usize], &[usize]) -> Result<ViewMut<'a>>;
        ViewMut::view => for<'b> fn(&'b ViewMut<'a>) -> View<'b>;
        ViewMut::view_mut => for<'b> fn(&'b mut ViewMut<'a>) -> ViewMut<'b>;
        ViewMut::write => fn(&mut ViewMut<'a>, &[f32]) -> Result<()>;
        ViewMut::write_bytes => fn(&mut ViewMut<'a>, &[u8]) -> Result<()>;
    }
    macro_rules! both_views {
        ($($view:ident),+) => {$(signatures! {
            $view::dtype => fn(&$view<'a>) -> DType;
            $view::shape => for<'b> fn(&'b $view<'a>) -> &'b [usize];
            $view::strides => for<'b> fn(&'b $view<'a>) -> &'b [usize];
            $view::address => fn(&$view<'a>) -> *mut c_void;
            $view::narrow => fn($view<'a>, usize, Range<usize>) -> Result<$view<'a>>;
            $view::transpose => fn($view<'a>, usize, usize) -> Result<$view<'a>>;
            $view::reshape => fn($view<'a>, &[usize]) -> Result<$view<'a>>;
            $view::strided => fn($view<'a>, usize, &[usize], &[usize]) -> Result<$view<'a>>;
        })+};
    }
    both_views!(View, ViewMut);
}

fn _weights<'a>(_: &'a ()) {
    signatures! {
        Format::affine => fn(u32, usize) -> Result<Format>;
        Format::dense => fn(DType) -> Result<Format>;
        Format::all => fn() -> Vec<Format>;
        Format::bits => fn(Format) -> u32;
        Format::group_size => fn(Format) -> Option<usize>;
        quantize => fn(View<'_>, Format) -> Result<Stored<'static>>;
        Stored::dense => fn(View<'a>) -> Result<Stored<'a>>;
        Stored::affine => fn(Format, View<'a>, View<'a>, View<'a>) -> Result<Stored<'a>>;
        Stored::format => fn(&Stored<'a>) -> Format;
        Stored::rows => fn(&Stored<'a>) -> usize;
        Stored::columns => fn(&Stored<'a>) -> usize;
        Stored::codes => for<'b> fn(&'b Stored<'a>) -> View<'b>;
        Stored::scales => for<'b> fn(&'b Stored<'a>) -> Option<View<'b>>;
        Stored::biases => for<'b> fn(&'b Stored<'a>) -> Option<View<'b>>;
        Stored::dequantize => fn(&Stored<'a>) -> Result<Stored<'static>>;
        Device::prepare => fn(&Device, &Stored<'_>) -> Result<Weights>;
        Device::prepare_siblings => fn(&Device, &[&Stored<'_>]) -> Result<Weights>;
        Device::prepared_bytes => fn(&Device, &[&Stored<'_>]) -> Result<usize>;
        Device::prepare_in => fn(&Device, &[&Stored<'_>], Buffer) -> Result<Weights>;
        Weights::device => fn(&Weights) -> &Device;
        Weights::format => fn(&Weights) -> Format;
        Weights::rows => fn(&Weights) -> usize;
        Weights::columns => fn(&Weights) -> usize;
        Weights::sibling => fn(&Weights, usize) -> Result<Weights>;
        Weights::export => fn(&Weights) -> Result<Stored<'static>>;
        Weights::matmul => fn(&Weights, &[f32]) -> Result<Vec<f32>>;
    }
}

fn _formats_and_experts<'a>(_: &'a ()) {
    signatures! {
        Format::is_affine => fn(Format) -> bool;
        quantize_with_global_scale => fn(View<'_>, Format, f32) -> Result<Stored<'static>>;
        quantize_ternary => fn(View<'_>, usize) -> Result<Stored<'static>>;
        Stored::affine_by_columns => fn(Format, View<'a>, View<'a>, View<'a>) -> Result<Stored<'a>>;
        Stored::scaled => fn(Format, View<'a>, View<'a>) -> Result<Stored<'a>>;
        Stored::gguf => fn(Format, View<'a>) -> Result<Stored<'a>>;
        Stored::transposed => fn(Stored<'a>) -> Result<Stored<'a>>;
        Stored::with_global_scale => fn(Stored<'a>, f32) -> Result<Stored<'a>>;
        Stored::with_global_factor => fn(Stored<'a>, f32) -> Result<Stored<'a>>;
        Stored::is_transposed => fn(&Stored<'a>) -> bool;
        Stored::global_scale => fn(&Stored<'a>) -> Option<f32>;
        Stored::global_factor => fn(&Stored<'a>) -> f32;
        Stored::dequantize_to => fn(&Stored<'a>, DType) -> Result<Stored<'static>>;

        Matmul::separate_outputs => fn(Matmul) -> Matmul;
        Plan::call_separate => fn(&'a Plan<Matmul>, View<'a>, [ViewMut<'a>; 3]) -> Call<'a, Matmul>;
        Plan::call_separate => fn(&'a Plan<Matmul>, View<'a>, Vec<ViewMut<'a>>) -> Call<'a, Matmul>;
        Matmul::experts => fn(Matmul, usize) -> Matmul;
        Call::expert_ids => fn(Call<'a, Matmul>, View<'a>) -> Call<'a, Matmul>;
        Call::input_ids => fn(Call<'a, Matmul>, View<'a>) -> Call<'a, Matmul>;
        Call::row_count => fn(Call<'a, Matmul>, View<'a>) -> Call<'a, Matmul>;
        Plan::patches => fn(&'a Plan<Layers>, View<'a>, [usize; 2], ViewMut<'a>) -> Call<'a, Layers>;
        Plan::requantize => fn(&'a Plan<Layers>, View<'a>, Format, Option<View<'a>>, ViewMut<'a>) -> Call<'a, Layers>;
    }
}

fn _plans<'a, O: Operation + 'a>(_: &'a ()) {
    signatures! {
        Device::plan => fn(&Device, O) -> Result<Plan<O>>;
        Plan::scratch_bytes => fn(&Plan<O>) -> usize;
        Call::scratch => fn(Call<'a, O>, ViewMut<'a>) -> Call<'a, O>;
        Call::run => fn(Call<'a, O>) -> Result<()>;
        Call::run_on => unsafe fn(Call<'a, O>, *mut c_void) -> Result<()>;
        [Precision::Exact, Precision::High, Precision::Fast] => [Precision; 3];

        Matmul::new => fn(&Weights, DType) -> Matmul;
        Matmul::max_rows => fn(Matmul, usize) -> Matmul;
        Matmul::precision => fn(Matmul, Precision) -> Matmul;
        Matmul::output => fn(Matmul, DType) -> Matmul;
        Plan::<Matmul>::run => fn(&Plan<Matmul>, View<'_>, ViewMut<'_>) -> Result<()>;
        Plan::<Matmul>::call => fn(&'a Plan<Matmul>, View<'a>, ViewMut<'a>) -> Call<'a, Matmul>;
        Call::bias => fn(Call<'a, Matmul>, View<'a>) -> Call<'a, Matmul>;

        [Mask::None, Mask::Causal] => [Mask; 2];
        Attention::new => fn(DType, usize, usize, usize) -> Attention;
        Attention::max_batch => fn(Attention, usize) -> Attention;
        Attention::max_queries => fn(Attention, usize) -> Attention;
        Attention::max_keys => fn(Attention, usize) -> Attention;
        Attention::value_size => fn(Attention, usize) -> Attention;
        Attention::mask => fn(Attention, Mask) -> Attention;
        Attention::precision => fn(Attention, Precision) -> Attention;
        Plan::<Attention>::run => fn(&Plan<Attention>, View<'_>, View<'_>, View<'_>, ViewMut<'_>) -> Result<()>;
        Plan::<Attention>::call =>
            fn(&'a Plan<Attention>, View<'a>, View<'a>, View<'a>, ViewMut<'a>) -> Call<'a, Attention>;
        Call::scale => fn(Call<'a, Attention>, f32) -> Call<'a, Attention>;
        Call::settled_keys => fn(Call<'a, Attention>, usize) -> Call<'a, Attention>;

        Lookup::new => fn(&Weights, DType) -> Lookup;
        Plan::<Lookup>::run => fn(&Plan<Lookup>, View<'_>, ViewMut<'_>) -> Result<()>;
        Plan::<Lookup>::call => fn(&'a Plan<Lookup>, View<'a>, ViewMut<'a>) -> Call<'a, Lookup>;

        [Pairing::Halves, Pairing::Adjacent] => [Pairing; 2];
        [Activation::Silu, Activation::GeluTanh] => [Activation; 2];
        Layers::new => fn(DType) -> Layers;
        Plan::rms_norm => fn(&'a Plan<Layers>, View<'a>, View<'a>, f32, ViewMut<'a>) -> Call<'a, Layers>;
        Plan::rope => fn(&'a Plan<Layers>, ViewMut<'a>, View<'a>, View<'a>, Pairing) -> Call<'a, Layers>;
        Plan::gate => fn(&'a Plan<Layers>, View<'a>, View<'a>, Activation, ViewMut<'a>) -> Call<'a, Layers>;
        Plan::add => fn(&'a Plan<Layers>, View<'a>, ViewMut<'a>) -> Call<'a, Layers>;
        Plan::copy => fn(&'a Plan<Layers>, View<'a>, ViewMut<'a>) -> Call<'a, Layers>;
    }
}

fn _caches_and_masks<'a>(_: &'a ()) {
    signatures! {
        [Mask::Boolean, Mask::Additive, Mask::Tree] => [Mask; 3];
        [CacheLayout::Contiguous, CacheLayout::Ring, CacheLayout::Paged] => [CacheLayout; 3];
        DType::I32 => DType;
        Attention::window => fn(Attention, usize) -> Attention;
        Attention::soft_cap => fn(Attention, f32) -> Attention;
        Attention::cache_layout => fn(Attention, CacheLayout) -> Attention;
        Attention::cache_format => fn(Attention, Format) -> Attention;
        Call::<Attention>::mask => fn(Call<'a, Attention>, View<'a>) -> Call<'a, Attention>;
        Call::<Attention>::sinks => fn(Call<'a, Attention>, View<'a>) -> Call<'a, Attention>;
        Call::<Attention>::log_sum_exp => fn(Call<'a, Attention>, ViewMut<'a>) -> Call<'a, Attention>;
        Call::<Attention>::key_groups => fn(Call<'a, Attention>, View<'a>, View<'a>) -> Call<'a, Attention>;
        Call::<Attention>::value_groups => fn(Call<'a, Attention>, View<'a>, View<'a>) -> Call<'a, Attention>;
        Call::<Attention>::sequences => fn(Call<'a, Attention>, Sequences<'a>) -> Call<'a, Attention>;

        Sequences::new => fn() -> Sequences<'a>;
        Sequences::key_counts => fn(Sequences<'a>, View<'a>) -> Sequences<'a>;
        Sequences::query_counts => fn(Sequences<'a>, View<'a>) -> Sequences<'a>;
        Sequences::first_positions => fn(Sequences<'a>, View<'a>) -> Sequences<'a>;
        Sequences::page_table => fn(Sequences<'a>, View<'a>) -> Sequences<'a>;

        Append::new => fn(DType) -> Append;
        Append::cache_layout => fn(Append, CacheLayout) -> Append;
        Append::cache_format => fn(Append, Format) -> Append;
        Plan::<Append>::run => fn(&Plan<Append>, View<'_>, ViewMut<'_>) -> Result<()>;
        Plan::<Append>::call => fn(&'a Plan<Append>, View<'a>, ViewMut<'a>) -> Call<'a, Append>;
        Call::<Append>::groups => fn(Call<'a, Append>, ViewMut<'a>, ViewMut<'a>) -> Call<'a, Append>;
        Call::<Append>::sequences => fn(Call<'a, Append>, Sequences<'a>) -> Call<'a, Append>;
    }
}

fn _steps<'a, O: Operation + 'a>(_: &'a ()) {
    signatures! {
        Plan::argmax => fn(&'a Plan<Layers>, View<'a>, ViewMut<'a>, ViewMut<'a>) -> Call<'a, Layers>;
        Plan::head_norm => fn(&'a Plan<Layers>, ViewMut<'a>, View<'a>, f32) -> Call<'a, Layers>;
        Plan::top_k => fn(&'a Plan<Layers>, View<'a>, bool, ViewMut<'a>, ViewMut<'a>) -> Call<'a, Layers>;
        Plan::weighted_sum => fn(&'a Plan<Layers>, View<'a>, View<'a>, ViewMut<'a>) -> Call<'a, Layers>;
        Device::recorder => fn(&Device) -> Result<Recorder>;
        Call::record => fn(Call<'a, O>, &mut Recorder) -> Result<()>;
        Recorder::finish => fn(Recorder) -> Result<Recording>;
        Recording::run => fn(&Recording) -> Result<()>;
    }
}

#[kernel]
fn scaled(x: &Row, factor: f32, y: &mut Row) {
    *y = x * factor;
}

fn _kernels<'a>() {
    signatures! {
        scaled => fn(DType) -> Kernel<scaled>;
        Kernel::new => fn(DType) -> Kernel<scaled>;
        Kernel::<scaled>::reference => fn(&Kernel<scaled>, (View<'a>, f32, ViewMut<'a>)) -> Result<Vec<Vec<f64>>>;
        Plan::<Kernel<scaled>>::run => fn(&'a Plan<Kernel<scaled>>, (View<'a>, f32, ViewMut<'a>)) -> Result<()>;
        Plan::<Kernel<scaled>>::call => fn(&'a Plan<Kernel<scaled>>, (View<'a>, f32, ViewMut<'a>)) -> Call<'a, Kernel<scaled>>;
        Plan::source => fn(&Plan<Kernel<scaled>>) -> Option<String>;
    }
    traits! {
        scaled => [KernelFunction];
        Kernel<scaled> => [Operation + Copy + Debug + Send + Sync];
    }
}

fn _traits() {
    traits! {
        f32, f16, bf16, u32, u8 => [Element];
        DeviceId, DType, Format, Precision, Mask => [Copy + Debug + Display + FromStr<Err = Error> + Eq + Hash];
        ErrorKind, Pairing, Activation => [Copy + Debug + Eq + Hash];
        Status, View<'_> => [Copy + Debug];
        Error => [std::error::Error + Clone + Send + Sync];
        Device, Weights => [Clone + Debug + Send + Sync];
        Matmul, Attention, Lookup, Layers => [Operation + Clone + Debug + Send + Sync];
        Buffer, Stored<'_>, Plan<Matmul>, Plan<Attention>, Plan<Lookup>, Plan<Layers> => [Debug + Send + Sync];
        DeviceBuilder, ViewMut<'_>, Call<'_, Matmul> => [Debug];
        i32 => [Element];
        CacheLayout => [Copy + Debug + Default + Display + FromStr<Err = Error> + Eq + Hash];
        Sequences<'_> => [Copy + Debug + Default];
        Append => [Operation + Copy + Debug + Send + Sync];
        Recording, Plan<Append> => [Debug + Send + Sync];
        Recorder => [Debug];
    }
}

#[test]
fn names_read_back() -> Result<()> {
    fn reads<T: FromStr<Err = Error> + Display>(names: &str) -> Result<()> {
        for name in names.split(' ') {
            assert_eq!(name.parse::<T>()?.to_string(), name);
        }
        Ok(())
    }
    reads::<DeviceId>("auto cpu cuda:0 cuda:3 wgpu")?;
    reads::<DType>("f32 f16 bf16 u32 u8")?;
    reads::<Format>("affine1-g32 affine4-g64 affine8-g128 f32 f16 bf16")?;
    reads::<Format>("mxfp4 mxfp8 mxfp8_e5m2 nvfp4 nvfp8 nvfp8_f16 fp4 fp4_f16 fp8_e4m3 fp8_e5m2_f16")?;
    reads::<Format>("int2 int8_f16 mxint3 q4 q8 q4_0 q4_1 q5_0 q8_0 q4_k q5_k q6_k")?;
    reads::<Precision>("exact high fast")?;
    reads::<DType>("i32")?;
    reads::<CacheLayout>("contiguous ring paged")?;
    reads::<Mask>("boolean additive tree")?;
    reads::<Mask>("none causal")
}

#[test]
fn a_callers_pool_gives_the_same_bits() -> Result<()> {
    let floats: Vec<f32> = (0..200 * 256).map(|i| (i as f32).sin()).collect();
    let stored = quantize(View::from_slice(&floats, &[200, 256])?, Format::affine(4, 64)?)?;
    let product = |builder: DeviceBuilder| builder.open()?.prepare(&stored)?.matmul(&floats[..5 * 256]);
    let ours = product(Device::builder(DeviceId::Cpu).threads(3))?;
    assert_eq!(product(Device::builder(DeviceId::Cpu).thread_pool(Arc::new(Inline)))?, ours);
    Ok(())
}
