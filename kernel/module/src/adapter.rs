// SPDX-License-Identifier: GPL-2.0-only
//! One RoCE function: the driver, and the hooks through which the kernel calls it.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::ffi::{c_int, c_ulong, c_void};
use core::fmt;
use core::mem::{MaybeUninit, offset_of};
use core::pin::Pin;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicBool, Ordering};
use core::time::Duration;

use bindings as c;
use hns_core::platform::{Health, Level, Platform, Worker};
use hns_core::verbs::{DeviceAttr, GidEntry};
use hns_core::{COUNTER_NAMES, Device, Errno, Result};

use crate::ffi::{FromC, check, check_pointer};
use crate::ib;
use crate::linux::Linux;
use crate::linux::heap::KBox;
use crate::linux::work::Work;
use crate::nic::Nic;

/// The most interrupt vectors that a function has.
const MAX_VECTORS: usize = 128;

/// What an interrupt handler is told.
struct Vector {
    adapter: *const Adapter,
    index: u32,
    irq: u32,
}

/// An `ib_device` and what goes with it. ib_core allocates it, zeroed.
#[repr(C)]
pub struct Adapter {
    ib: UnsafeCell<c::ib_device>,
    /// Initialised for as long as any hook is installed.
    driver: UnsafeCell<MaybeUninit<Device<Linux>>>,
    notifier: UnsafeCell<c::notifier_block>,
    vectors: [UnsafeCell<Vector>; MAX_VECTORS],
    is_link_up: AtomicBool,
    is_stopped: AtomicBool,
}

/// One of our devices, whose driver is running.
impl FromC for &Adapter {
    type C = *mut c::ib_device;

    unsafe fn from_c(raw: Self::C) -> Self {
        // SAFETY: each of our `ib_device`s is the start of an `Adapter`.
        unsafe { &*raw.cast() }
    }
}

impl Adapter {
    pub fn ib(&self) -> *mut c::ib_device {
        self.ib.get()
    }

    fn device(&self) -> &Device<Linux> {
        // SAFETY: outside this module an `Adapter` is reached only through a hook.
        unsafe { (*self.driver.get()).assume_init_ref() }
    }

    /// The driver, for making objects.
    ///
    /// # Safety
    /// Nothing is asked of its platform. Whatever comes of it is dropped during the callback or given
    /// to an object of ib_core's on this device, so that it is gone before the adapter. A CQ, QP or SRQ
    /// is made with the cookie of the object that it goes to, since events are delivered to that address.
    pub unsafe fn driver(&self) -> &Device<Linux> {
        self.device()
    }

    pub fn nic(&self) -> &Nic {
        self.device().platform().nic()
    }

    pub fn attr(&self) -> DeviceAttr {
        self.device().attr()
    }

    pub fn counters(&self) -> Result<[u64; COUNTER_NAMES.len()]> {
        self.device().counters()
    }

    pub fn set_gid(&self, index: u32, entry: Option<&GidEntry>) -> Result {
        self.device().set_gid(index, entry)
    }

    pub fn dca_report(&self, out: &mut impl fmt::Write) -> fmt::Result {
        self.device().dca_report(out)
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Relaxed)
    }

    /// # Safety
    /// `adapter` is an `Adapter` whose driver is running.
    unsafe fn work(adapter: *const c_void, worker: Worker) -> Option<Duration> {
        // SAFETY: the caller's promise.
        unsafe { &*adapter.cast::<Self>() }.device().work(worker)
    }

    /// # Safety
    /// It is called as the handler that [`Interrupts::request`] installed.
    unsafe extern "C" fn interrupt(_irq: c_int, vector: *mut c_void) -> c::irqreturn_t {
        // SAFETY: this is the `Vector` that the handler was installed with, while the driver runs.
        let (vector, adapter) = unsafe {
            let vector = &*vector.cast::<Vector>();
            (vector, &*vector.adapter)
        };
        if adapter.device().interrupt(vector.index) {
            c::IRQ_HANDLED
        } else {
            c::IRQ_NONE
        }
    }

    /// # Safety
    /// It is called as the notifier that [`Instance::start`] installed.
    unsafe extern "C" fn netdev_event(
        block: *mut c::notifier_block,
        event: c_ulong,
        info: *mut c_void,
    ) -> c_int {
        // SAFETY: the block is the one in an `Adapter`, and every event starts with its network device.
        let (adapter, netdev) = unsafe {
            let adapter = &*block.byte_sub(offset_of!(Self, notifier)).cast::<Self>();
            (adapter, (*info.cast::<c::netdev_notifier_info>()).dev)
        };
        if netdev == adapter.nic().netdev() {
            match event as c::netdev_cmd {
                c::NETDEV_REGISTER | c::NETDEV_CHANGEADDR => adapter.follow_mac(),
                // SAFETY: the notifier is installed only while the device is registered.
                c::NETDEV_UP | c::NETDEV_DOWN | c::NETDEV_CHANGE => unsafe {
                    adapter.follow_link()
                },
                _ => {}
            }
        }
        c::NOTIFY_DONE as c_int
    }

    fn follow_mac(&self) {
        if let Err(error) = self.device().set_mac(self.nic().link().mac) {
            self.device().platform().log(
                Level::Error,
                format_args!("cannot set the MAC address: {error}"),
            );
        }
    }

    /// # Safety
    /// The device is registered.
    unsafe fn follow_link(&self) {
        let is_up = self.nic().link().up;
        if self.is_link_up.swap(is_up, Ordering::Relaxed) != is_up {
            // SAFETY: the caller's promise.
            unsafe { ib::events::report_port_state(self, is_up) };
        }
    }
}

/// Undoes one step of [`Instance::start`] when dropped.
struct Undo<T>(T, unsafe fn(&T));

impl<T> Undo<T> {
    /// # Safety
    /// `undo` may be called with `value` when the result is dropped.
    unsafe fn new(value: T, undo: unsafe fn(&T)) -> Self {
        Self(value, undo)
    }
}

impl<T> Drop for Undo<T> {
    fn drop(&mut self) {
        // SAFETY: `new`'s caller allows it.
        unsafe { self.1(&self.0) }
    }
}

/// The handlers of an adapter's first `count` vectors.
struct Interrupts {
    adapter: NonNull<Adapter>,
    count: usize,
}

impl Interrupts {
    /// # Safety
    /// The adapter's driver runs until the result is dropped, and has no handlers yet.
    unsafe fn request(adapter: &Adapter) -> Result<Self> {
        let vectors = adapter
            .vectors
            .get(..adapter.device().vectors() as usize)
            .ok_or(Errno::EINVAL)?;
        let mut requested = Self {
            adapter: adapter.into(),
            count: 0,
        };
        for (index, vector) in (0..).zip(vectors) {
            let (irq, name) = (adapter.nic().irq(index)?, c"hns_roce_rs".as_ptr());
            // SAFETY: no handler reads the `Vector` yet, and it stays in place until `drop`.
            check(unsafe {
                vector.get().write(Vector {
                    adapter,
                    index,
                    irq,
                });
                c::request_threaded_irq(
                    irq,
                    Some(Adapter::interrupt),
                    None,
                    0,
                    name,
                    vector.get().cast(),
                )
            })?;
            requested.count += 1;
        }
        Ok(requested)
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        // SAFETY: the adapter is alive, and these vectors have our handlers.
        unsafe {
            for vector in self.adapter.as_ref().vectors.iter().take(self.count) {
                c::free_irq((*vector.get()).irq, vector.get().cast());
            }
        }
    }
}

/// Owns a running adapter. Fields drop from first to last: the hooks, the driver, then its memory.
pub struct Instance {
    _debugfs: Undo<*mut c::dentry>,
    _notifier: Undo<*mut c::notifier_block>,
    _registration: Undo<NonNull<Adapter>>,
    _interrupts: Interrupts,
    _workers: [Undo<NonNull<Work>>; 2],
    _driver: Undo<*mut Device<Linux>>,
    _works: [Pin<KBox<Work>>; 2],
    memory: Undo<NonNull<Adapter>>,
}

impl Instance {
    /// Probes the function, and registers its `ib_device`.
    pub fn start(nic: Nic) -> Result<KBox<Self>> {
        // SAFETY: each step needs only the ones before it, which are undone after it: by the order
        // of the locals on failure, and by that of the fields otherwise. Zero suits an `Adapter`.
        // Only `Adapter::driver` lets the platform out, on conditions that include `Linux::new`'s.
        unsafe {
            let raw = check_pointer(c::glue_alloc_device(size_of::<Adapter>(), nic.device()))?
                .cast::<Adapter>();
            let memory = Undo::new(raw, |adapter| c::ib_dealloc_device(adapter.as_ref().ib()));
            let adapter = raw.as_ref();

            let work = |worker| Work::new(worker, Adapter::work, ptr::from_ref(adapter).cast());
            let works = [work(Worker::Kernel)?, work(Worker::Processes)?];
            let pointers = works.each_ref().map(|work| NonNull::from(&**work));
            let slot = adapter.driver.get().cast::<Device<Linux>>();
            let function = nic.function();
            slot.write(Device::probe(
                Linux::new(nic, adapter.ib(), pointers),
                function,
            )?);
            let driver = Undo::new(slot, |driver| driver.drop_in_place());

            let workers = pointers.map(|work| {
                work.as_ref().enable();
                Undo::new(work, |work| work.as_ref().disable())
            });
            let interrupts = Interrupts::request(adapter)?;

            adapter
                .is_link_up
                .store(adapter.nic().link().up, Ordering::Relaxed);
            ib::register(adapter)?;
            let registration = Undo::new(raw, |adapter| Self::unregister(adapter.as_ref()));

            let block = adapter.notifier.get();
            (*block).notifier_call = Some(Adapter::netdev_event);
            check(c::register_netdevice_notifier(block))?;
            let notifier = Undo::new(block, |&block| _ = c::unregister_netdevice_notifier(block));

            let debugfs = Undo::new(c::glue_create_debugfs(adapter.ib()), |&directory| {
                c::debugfs_remove(directory)
            });
            KBox::new(Self {
                _debugfs: debugfs,
                _notifier: notifier,
                _registration: registration,
                _interrupts: interrupts,
                _workers: workers,
                _driver: driver,
                _works: works,
                memory,
            })
        }
    }

    /// Has every consumer destroy its objects, and takes those of processes from them.
    ///
    /// # Safety
    /// The device is registered.
    unsafe fn unregister(adapter: &Adapter) {
        // Consumers wait for their requests to be flushed, which a device in reset will never do.
        if adapter.is_stopped() || adapter.nic().health() != Health::Running {
            adapter.device().fail();
        }
        // SAFETY: the caller's promise.
        unsafe { c::ib_unregister_device(adapter.ib()) }
    }

    /// Keeps the kernel and every process off the registers, ahead of a reset.
    pub fn stop(&self) {
        // SAFETY: we own it.
        let adapter = unsafe { self.memory.0.as_ref() };
        adapter.is_stopped.store(true, Ordering::Relaxed);
        adapter.device().stop();
        // SAFETY: an instance is registered. This excludes `mmap`, which from then on sees the flag.
        unsafe { c::rdma_user_mmap_disassociate(adapter.ib()) };
    }
}
