//! USDT probes, with the C provider's names and arguments. docs/operating.md lists them.
//!
//! Each has a *semaphore*, a counter that a tracer raises while it is attached. A post or a poll tests that
//! once, and if it is raised takes its slow path, which has the probe. The `probe` crate cannot do that, since
//! it keeps its semaphores to itself.

use std::sync::atomic::AtomicU32;

macro_rules! semaphores {
    ($($name:ident),*) => {$(
        #[allow(non_upper_case_globals)]
        #[used]
        #[unsafe(link_section = ".probes")]
        pub static $name: AtomicU32 = AtomicU32::new(0);
    )*};
}
semaphores!(
    post_send, post_recv, poll_cq, flush, dca_attach, dca_detach, dca_wait
);

/// Whether a tracer is attached to a probe. With its branch this takes two instructions.
macro_rules! is_traced {
    ($name:ident) => {{
        let tracers: u32;
        // Only the finished library, which aborts on a panic, is small enough for a load that reaches 1 MiB.
        #[cfg(all(target_arch = "aarch64", panic = "abort"))]
        #[allow(unused_unsafe)]
        // SAFETY: the instruction only loads the semaphore.
        unsafe {
            std::arch::asm!(
                "ldr {:w}, {}", out(reg) tracers, sym $crate::probes::$name,
                options(nostack, readonly, preserves_flags),
            );
        }
        #[cfg(not(all(target_arch = "aarch64", panic = "abort")))]
        #[allow(unused_unsafe)]
        // SAFETY: the semaphore is a static that no thread writes. An atomic load would cost an instruction more.
        unsafe {
            tracers = $crate::probes::$name.as_ptr().read_volatile();
        }
        tracers != 0
    }};
}

/// A `nop`, and the ELF note that tells tracers of it, in the format of SystemTap's `sdt.h`.
macro_rules! probe_site {
    ($syntax:tt, $name:ident, $device:expr, $($argument:expr),*) => {
        std::arch::asm!(
            "990: nop",
            ".pushsection .note.stapsdt, \"\", \"note\"",
            ".balign 4",
            ".4byte 8, 992f - 991f, 3",
            ".asciz \"stapsdt\"",
            "991: .8byte 990b, _.stapsdt.base, {}",
            concat!(".asciz \"rdma_core_hns\", \"", stringify!($name), "\""),
            concat!(".asciz \"8@{}", $($crate::probes::next_argument!($argument),)* "\""),
            "992: .balign 4",
            ".popsection",
            ".ifndef _.stapsdt.base",
            ".pushsection .stapsdt.base, \"aGR\", \"progbits\", .stapsdt.base, comdat",
            ".weak _.stapsdt.base",
            ".hidden _.stapsdt.base",
            "_.stapsdt.base: .space 1",
            ".popsection",
            ".endif",
            sym $crate::probes::$name, in(reg) $device, $(in(reg) u64::from($argument),)*
            options(nostack, readonly, preserves_flags), options $syntax,
        )
    };
}

macro_rules! next_argument {
    ($argument:expr) => {
        " 8@{}"
    };
}

/// Fires a probe, if it is traced. Its first argument is the name of `$log`'s device.
macro_rules! probe {
    ($name:ident, $log:expr, $($argument:expr),* $(,)?) => {
        if $crate::probes::is_traced!($name) {
            $crate::rarely();
            let device = $log.device().as_ptr();
            #[allow(unused_unsafe)]
            // SAFETY: the only instruction is a `nop`.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                $crate::probes::probe_site!((att_syntax), $name, device, $($argument),*);
                #[cfg(not(target_arch = "x86_64"))]
                $crate::probes::probe_site!((), $name, device, $($argument),*);
            }
        }
    };
}

pub(crate) use {is_traced, next_argument, probe, probe_site};
