//! Compiled programs. Each is compiled once for a device; between processes, only the driver's own cache keeps them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use flatmul_core::Result;
use flatmul_core::backend::Source;

use super::{Gpu, lock};
use crate::shader::{Expansion, UNIFORMS};

pub struct Program {
    pub(super) pipeline: wgpu::ComputePipeline,
    pub(super) layout: wgpu::BindGroupLayout,
    /// For each storage binding.
    pub(super) writable: Vec<bool>,
}

type Entry = Arc<OnceLock<Result<Arc<Program>>>>;

pub struct Programs {
    /// By [`Source::key`].
    known: Mutex<HashMap<(String, usize), Entry>>,
    edit: Option<[&'static str; 2]>,
}

impl Programs {
    pub fn new(edit: Option<[&'static str; 2]>) -> Self {
        Self { known: Mutex::default(), edit }
    }

    fn entry(&self, source: &Source) -> Entry {
        lock(&self.known).entry(source.key()).or_default().clone()
    }
}

impl Gpu {
    pub(crate) fn program(&self, source: &Source) -> Result<Arc<Program>> {
        self.programs.entry(source).get_or_init(|| self.build(source).map(Arc::new)).clone()
    }

    pub(crate) fn compile(&self, sources: &[Source]) -> Result<()> {
        let new = Vec::from_iter(sources.iter().filter(|source| self.programs.entry(source).get().is_none()));
        let (workers, left) =
            (std::thread::available_parallelism().map_or(1, usize::from), Mutex::new(new.iter()));
        std::thread::scope(|scope| {
            for _ in 0..workers.min(new.len()) {
                scope.spawn(|| {
                    std::iter::from_fn(|| lock(&left).next()).for_each(|source| drop(self.program(source)))
                });
            }
        });
        sources.iter().try_for_each(|source| self.program(source).map(drop))
    }

    fn build(&self, source: &Source) -> Result<Program> {
        let (expansion, device) = (Expansion::of(source), &self.driver.device);
        // A counter in each loop would keep the driver from unrolling it, and a clamp on each index from joining the
        // stores that feed cooperative matrices: on an H100, a clamp halves their width.
        let bounds_checks = !expansion.is_on("SIDE");
        let checks =
            wgpu::ShaderRuntimeChecks { force_loop_bounding: false, bounds_checks, ..Default::default() };
        let Expansion { mut text, writable, .. } = expansion;
        if let Some([old, new]) = self.programs.edit {
            text = text.replace(old, new);
        }
        let storage =
            writable.iter().map(|writable| wgpu::BufferBindingType::Storage { read_only: !writable });
        let kinds = [wgpu::BufferBindingType::Uniform; UNIFORMS].into_iter().chain(storage);
        let entries = Vec::from_iter(kinds.zip(0..).map(|(ty, binding)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        }));
        self.driver.attempt("compile a kernel", || {
            let descriptor =
                wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(text.into()) };
            // SAFETY: every loop of our kernels ends. Their indices follow from sizes that the runtime has checked,
            // or from counts, pages and parents that they check themselves.
            let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &entries,
            });
            let groups =
                wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[Some(&layout)], ..Default::default() };
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&device.create_pipeline_layout(&groups)),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            });
            Program { pipeline, layout, writable }
        })
    }
}
