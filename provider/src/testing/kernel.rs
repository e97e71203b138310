//! As little of libibverbs and the kernel as the provider needs, with DCA's rules enforced.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_ulong, c_void};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::slice;
use std::sync::OnceLock;

use hns_hw::{Chip, PAGE_SIZE};
use hns_kernel_abi::dca::{
    self, StatusSlot, attach, dereg, detach, identify, keep_receives, query, reg, release,
};
use hns_kernel_abi::hns::{self, context_config, qp_cap};
use hns_kernel_abi::uverbs::ioctl::{Attr, IoctlHdr};

use crate::abi::{self, QpMask, QpState};
use crate::libibverbs::release::Release;
use crate::libibverbs::{BUFFER_SIZES, Library};
use crate::sync::{Mutex, Relaxed};

type Any = *mut c_void;

pub const STATUS_AREA: u64 = 1 << 16;
pub const STATUS_BYTES: u32 = 4096;
pub const RESET_PAGE: u64 = 2 << 16;

/// What kind of kernel to be.
#[derive(Clone, Copy)]
pub struct Traits {
    pub chip: Chip,
    /// The `context_config` bits that it knows.
    pub config: u32,
    /// The ids of REG, if it has DCA's methods.
    pub dca: Option<reg::Dialect>,
    /// Whether it refuses a request that is longer than mainline's.
    pub strict: bool,
    /// Whether it frees a ring only in [`Kernel::age`], as openEuler's driver does, and lacks our methods.
    pub ages: bool,
    /// What its reset page first holds, if it has one.
    pub reset_page: Option<hns::ResetState>,
}

impl Default for Traits {
    fn default() -> Self {
        Self {
            chip: Chip::Hip09,
            config: u32::MAX,
            dca: Some(reg::CURRENT),
            strict: false,
            ages: false,
            reset_page: None,
        }
    }
}

#[derive(Default)]
pub struct Qp {
    pub state: QpState,
    pub request: hns::CreateQp,
    pub cap: abi::QpCap,
    /// The chunk's key and the page within it, for each page of a borrowed ring.
    pub pages: Vec<(u64, usize)>,
    detached: bool,
    /// How many requests the device has finished.
    pub finished: u32,
    /// Within a command that has the QP's uverbs object to itself.
    busy: bool,
    /// The send queue's head when the QP was last moved to the error state.
    pub flushed_to: u32,
    /// The same for the receive queue.
    pub receives_flushed_to: u32,
}

fn head(record: u64) -> u32 {
    // SAFETY: a record is live while the QP is.
    unsafe { (record as *const u32).as_ref() }
        .copied()
        .unwrap_or(0)
}

impl Qp {
    /// Has the device finish all that has been posted.
    pub fn finish(&mut self) {
        self.finished = head(self.request.sdb_addr);
    }

    fn is_idle(&self) -> bool {
        self.state != QpState::RTS || self.finished == head(self.request.sdb_addr)
    }
}

pub struct Chunk {
    pub address: u64,
    pages: usize,
    handle: u32,
}

#[derive(Default)]
pub struct Kernel {
    pub traits: Traits,
    pub numbers: u32,
    pub qps: BTreeMap<u32, Qp>,
    pub chunks: BTreeMap<u64, Chunk>,
    /// The ring of the newest CQ.
    pub cq_ring: u64,
    pub ioctls: usize,
    pub detaches: usize,
    pub device_queries: usize,
    /// Whether it has taken the device from the context.
    pub is_removed: bool,
    /// The length of the newest region.
    pub region_length: usize,
    /// What stands for the device's pages and the status area.
    pub file: Option<File>,
    /// The length of each range given to `ibv_dontfork_range`.
    pub kept_from_children: Vec<usize>,
}

thread_local! {
    /// Each test has a kernel of its own. loom runs all of a model's threads on one.
    pub static CURRENT: RefCell<Option<Rc<Mutex<Kernel>>>> = const { RefCell::new(None) };
}

pub fn with<T>(act: impl FnOnce(&mut Kernel) -> T) -> T {
    let kernel = CURRENT.with_borrow(|kernel| kernel.clone().expect("a rig"));
    act(&mut kernel.lock())
}

/// A command on a QP takes two steps, so that one that overlaps another is caught.
fn on_qp<T>(handle: u32, act: impl FnOnce(&mut Kernel) -> T) -> T {
    with(|kernel| {
        assert!(
            !std::mem::replace(&mut kernel.qp(handle).busy, true),
            "EBUSY"
        )
    });
    with(|kernel| {
        kernel.qp(handle).busy = false;
        act(kernel)
    })
}

impl Kernel {
    pub fn qp(&mut self, handle: u32) -> &mut Qp {
        self.qps.get_mut(&handle).expect("a live handle")
    }

    fn number(&mut self) -> u32 {
        self.numbers += 1;
        while self.qps.contains_key(&self.numbers) {
            self.numbers += 1;
        }
        self.numbers
    }

    /// Changes a QP's state, as the provider asks or as a fault makes the kernel do.
    pub fn enter(&mut self, handle: u32, state: QpState) {
        let qp = self.qp(handle);
        qp.state = state;
        if matches!(state, QpState::ERR | QpState::RESET) {
            qp.finished = 0;
            qp.flushed_to = head(qp.request.sdb_addr);
            qp.receives_flushed_to = head(qp.request.db_addr);
            self.free_ring(handle);
        }
    }

    fn free_ring(&mut self, handle: u32) {
        self.qp(handle).pages.clear();
        self.qp(handle).detached = false;
        self.status_bit(handle, |slot| slot.attached_word, Some(false));
    }

    /// Reads one of a QP's bits in the status area, and then changes it if there is a `new` value.
    pub fn status_bit(
        &self,
        handle: u32,
        word: fn(StatusSlot) -> usize,
        new: Option<bool>,
    ) -> bool {
        let (Some(file), Some(slot)) = (
            &self.file,
            StatusSlot::locate(handle, STATUS_BYTES as usize),
        ) else {
            return false;
        };
        let offset = STATUS_AREA + 8 * word(slot) as u64;
        let old = self.word_at(offset);
        if let Some(new) = new {
            let word = old & !slot.mask | if new { slot.mask } else { 0 };
            file.write_all_at(&word.to_le_bytes(), offset).unwrap();
        }
        old & slot.mask != 0
    }

    /// What a page that the provider has mapped holds at `offset` of the device's file.
    pub fn word_at(&self, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        let file = self.file.as_ref().expect("a rig");
        file.read_exact_at(&mut bytes, offset).unwrap();
        u64::from_le_bytes(bytes)
    }

    pub fn set_reset_page(&self, state: hns::ResetState) {
        let file = self.file.as_ref().expect("a rig");
        file.write_all_at(&state.word().to_le_bytes(), RESET_PAGE)
            .unwrap();
    }

    /// Frees the detached rings that the device has finished with.
    pub fn age(&mut self) {
        let idle = |(&handle, qp): (&u32, &Qp)| (qp.detached && qp.is_idle()).then_some(handle);
        for handle in self.qps.iter().filter_map(idle).collect::<Vec<_>>() {
            assert!(!self.status_bit(handle, |slot| slot.lock_word, None));
            self.free_ring(handle);
        }
    }

    fn free_pages(&self) -> Vec<(u64, usize)> {
        let all = self
            .chunks
            .iter()
            .flat_map(|(&key, chunk)| (0..chunk.pages).map(move |page| (key, page)));
        all.filter(|page| !self.qps.values().any(|qp| qp.pages.contains(page)))
            .collect()
    }

    /// Lends every other free page first, so that rings are scattered. Returns whether they are new.
    fn attach(&mut self, handle: u32) -> Result<bool, c_int> {
        let qp = self.qp(handle);
        if qp.state == QpState::ERR {
            return Err(libc::EINVAL);
        }
        qp.detached = false;
        let needed =
            (1usize << qp.request.log_sq_bb_count << qp.request.log_sq_stride).div_ceil(PAGE_SIZE);
        let new = qp.pages.is_empty();
        if new {
            let mut free = self.free_pages();
            free.sort_by_key(|&(_, page)| page % 2);
            self.qp(handle).pages = free.get(..needed).unwrap_or_default().to_vec();
            self.status_bit(
                handle,
                |slot| slot.attached_word,
                Some(free.len() >= needed),
            );
        }
        Ok(new)
    }

    fn dca(&mut self, method: (u16, u16), attributes: &mut [Attr]) -> Result<(), c_int> {
        self.ioctls += 1;
        if self.is_removed {
            return Err(libc::EIO);
        }
        let ids = self.traits.dca.ok_or(libc::EPROTONOSUPPORT)?;
        let given = attributes.to_vec();
        let get = |id| {
            given
                .iter()
                .find(|attr| attr.attr_id == id)
                .map(|attr| attr.data)
                .ok_or(libc::EPROTONOSUPPORT)
        };
        let put = |id, value: u64| {
            let attr = given
                .iter()
                .find(|attr| attr.attr_id == id)
                .expect("an output");
            // SAFETY: an output's data is the address of `len` bytes.
            unsafe {
                (attr.data as *mut u8).copy_from(value.to_le_bytes().as_ptr(), attr.len.into())
            }
        };
        let handle = get(dca::ATTR_HANDLE)? as u32;
        match method {
            (dca::OBJECT, reg::METHOD) => {
                let (key, address, bytes) = (get(ids.key)?, get(ids.addr)?, get(ids.len)?);
                if given.iter().any(|attr| {
                    ![dca::ATTR_HANDLE, ids.key, ids.addr, ids.len].contains(&attr.attr_id)
                }) {
                    return Err(libc::EPROTONOSUPPORT);
                }
                let handle = self.number();
                assert!(
                    self.chunks
                        .insert(
                            key,
                            Chunk {
                                address,
                                pages: bytes as usize / PAGE_SIZE,
                                handle
                            }
                        )
                        .is_none()
                );
                attributes[0].data = handle.into();
            }
            (dca::OBJECT, dereg::METHOD) => {
                let lent: Vec<_> = self.qps.values().flat_map(|qp| &qp.pages).collect();
                self.chunks.retain(|key, chunk| {
                    let in_use = lent.iter().any(|(owner, _)| owner == key);
                    assert!(
                        chunk.handle != handle || !in_use,
                        "a chunk in use is unpinned"
                    );
                    chunk.handle != handle
                });
            }
            (dca::OBJECT, attach::METHOD) => {
                put(attach::OUT_FLAGS, self.attach(handle)?.into());
                put(attach::OUT_PAGES, self.qp(handle).pages.len() as u64);
            }
            (dca::OBJECT, detach::METHOD) => {
                (self.qp(handle).detached, self.detaches) = (true, self.detaches + 1)
            }
            (dca::OBJECT, query::METHOD) => {
                let index = get(query::PAGE_INDEX)? as usize;
                let &(key, page) = self.qp(handle).pages.get(index).ok_or(libc::EINVAL)?;
                put(query::OUT_KEY, key);
                put(query::OUT_OFFSET, (page * PAGE_SIZE) as u64);
                put(query::OUT_PAGE_COUNT, 1);
            }
            _ if self.traits.ages => return Err(libc::EPROTONOSUPPORT),
            (dca::EXTENSION, identify::METHOD) => {
                put(identify::OUT_SIGNATURE, identify::SIGNATURE);
                put(identify::OUT_FEATURES, identify::KEEPS_RECEIVES.into());
            }
            (dca::EXTENSION, keep_receives::METHOD) => {}
            (dca::EXTENSION, release::METHOD) => match self.qp(handle) {
                qp if !qp.is_idle() => return Err(libc::EAGAIN),
                _ => self.free_ring(handle),
            },
            _ => return Err(libc::EPROTONOSUPPORT),
        }
        Ok(())
    }
}

/// The driver's part of a buffer whose first part is the structure `core`.
unsafe fn part<'a, T>(buffer: Any, core: &str) -> &'a mut T {
    let &(_, offset) = BUFFER_SIZES
        .iter()
        .find(|(name, _)| *name == core)
        .expect(core);
    // SAFETY: the caller names the structure that the buffer starts with.
    unsafe { &mut *buffer.byte_add(offset).cast() }
}

/// Defines libibverbs' functions, and `find` for them. Those under `succeed` only do that.
macro_rules! functions {
    (succeed $($idle:ident),*; $(fn $name:ident($($argument:tt: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(#[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the provider calls these as it would call libibverbs.
            unsafe { $body }
        })*

        fn find(name: &str) -> *const () {
            match name {
                $(stringify!($idle))|* => succeed as *const (),
                $(stringify!($name) => $name as *const (),)*
                _ => unsupported as *const (),
            }
        }
    };
}

extern "C" fn succeed() -> c_int {
    0
}

extern "C" fn unsupported() -> c_int {
    libc::EOPNOTSUPP
}

functions! {
    succeed verbs_uninit_context, verbs_set_ops, ibv_dofork_range, ibv_cmd_alloc_pd,
        ibv_cmd_dealloc_pd, ibv_cmd_rereg_mr, ibv_cmd_dereg_mr, ibv_cmd_destroy_cq, ibv_cmd_destroy_srq;

    fn _verbs_init_and_alloc_context(_: Any, fd: c_int, size: usize) -> Any {
        let start = libc::calloc(1, size);
        (*start.byte_add(release().context_offset()).cast::<abi::IbvContext>()).cmd_fd.store(fd, Relaxed);
        start
    }
    fn ibv_dontfork_range(_: Any, length: usize) -> c_int {
        with(|kernel| kernel.kept_from_children.push(length));
        0
    }
    fn ibv_cmd_get_context(_: Any, request: Any, length: usize, response: Any) -> c_int {
        let traits = with(|kernel| kernel.traits);
        let asked: &mut hns::AllocContext = part(request, "ibv_get_context");
        let sent = request as usize + length - ptr::from_mut(asked) as usize;
        if traits.strict && sent > hns::AllocContext::MAINLINE_BYTES {
            return libc::EOPNOTSUPP;
        }
        let config = asked.config & traits.config;
        let status = u32::from(config & context_config::DCA != 0);
        *part(response, "ib_uverbs_get_context_resp") = hns::AllocContextResp {
            qp_tab_size: 1000,
            cqe_size: if traits.chip == Chip::Hip09 { 64 } else { 32 },
            config,
            max_inline_data: 1024,
            dca_qps: status * 1000,
            dca_mmap_size: status * STATUS_BYTES,
            dca_mmap_key: STATUS_AREA,
            reset_mmap_key: traits.reset_page.map_or(0, |_| RESET_PAGE),
            ..Default::default()
        };
        0
    }
    fn ibv_cmd_query_device_any(_: Any, _: Any, attr: &mut abi::DeviceAttr) -> c_int {
        attr.hw_ver = with(|kernel| kernel.traits.chip.hw_version());
        [attr.max_qp_wr, attr.max_cqe, attr.max_srq_wr, attr.max_mr, attr.max_srq] = [1 << 15; 5];
        [attr.max_sge, attr.max_srq_sge] = [64; 2];
        with(|kernel| {
            kernel.device_queries += 1;
            if kernel.is_removed { libc::EIO } else { 0 }
        })
    }
    fn ibv_cmd_reg_mr(_: Any, _: Any, length: usize, _: u64, _: c_int, mr: &abi::VerbsMr) -> c_int {
        with(|kernel| kernel.region_length = length);
        mr.ibv_mr.lkey.store(with(Kernel::number) << 8, Relaxed);
        0
    }
    fn ibv_cmd_reg_dmabuf_mr(_: Any, _: u64, _: usize, _: u64, _: c_int, _: c_int, mr: &abi::VerbsMr) -> c_int {
        mr.ibv_mr.lkey.store(with(Kernel::number) << 8, Relaxed);
        0
    }
    fn ibv_cmd_create_cq_ex(_: Any, _: Any, _: Any, request: Any, _: usize, response: Any) -> c_int {
        let ring = part::<hns::CreateCq>(request, "ibv_create_cq_ex").buf_addr;
        with(|kernel| kernel.cq_ring = ring);
        part::<hns::CreateCqResp>(response, "ib_uverbs_ex_create_cq_resp").cap_flags = hns::CQ_RECORD_DB;
        0
    }
    fn ibv_cmd_create_srq_ex(_: Any, _: Any, _: Any, _: Any, _: usize, response: Any) -> c_int {
        part::<hns::CreateSrqResp>(response, "ib_uverbs_create_srq_resp").srqn = with(Kernel::number);
        0
    }
    fn ibv_cmd_create_qp_ex2(_: Any, qp: &abi::IbvQp, attr: &abi::QpInitEx, request: Any, _: usize, response: Any) -> c_int {
        let request: hns::CreateQp = *part(request, "ibv_create_qp_ex");
        let number = with(|kernel| {
            let number = kernel.number();
            kernel.qps.insert(number, Qp { request, cap: attr.cap, ..Qp::default() });
            number
        });
        qp.handle.store(number, Relaxed);
        qp.qp_num.store(number, Relaxed);
        let lent = if request.buf_addr == 0 { qp_cap::DCA_ATTACH | qp_cap::DCA_DETACH } else { 0 };
        part::<hns::CreateQpResp>(response, "ib_uverbs_ex_create_qp_resp").cap_flags = qp_cap::RQ_RECORD_DB | lent;
        0
    }
    fn ibv_cmd_modify_qp_ex(qp: &abi::IbvQp, attr: &abi::QpAttr, mask: QpMask, _: Any, _: usize, response: Any) -> c_int {
        let handle = qp.handle.load(Relaxed);
        let modify = |kernel: &mut Kernel| {
            if mask.contains(QpMask::STATE) && !kernel.is_removed {
                kernel.enter(handle, attr.qp_state);
            }
            if kernel.is_removed { libc::EIO } else { 0 }
        };
        part::<hns::ModifyQpResp>(response, "ib_uverbs_ex_modify_qp_resp").dcan = handle;
        on_qp(handle, modify)
    }
    fn ibv_cmd_query_qp(qp: &abi::IbvQp, attr: &mut abi::QpAttr) -> c_int {
        attr.qp_state = on_qp(qp.handle.load(Relaxed), |kernel| kernel.qp(qp.handle.load(Relaxed)).state);
        0
    }
    fn ibv_cmd_destroy_qp(qp: &abi::IbvQp) -> c_int {
        on_qp(qp.handle.load(Relaxed), |kernel| kernel.qps.remove(&qp.handle.load(Relaxed)));
        0
    }
    fn ioctl(_: c_int, _: c_ulong, header: *mut IoctlHdr) -> c_int {
        let attributes = slice::from_raw_parts_mut(header.add(1).cast::<Attr>(), (*header).num_attrs.into());
        let (method, handle) = (((*header).object_id, (*header).method_id), attributes[0].data as u32);
        let call = |kernel: &mut Kernel| kernel.dca(method, attributes).err().unwrap_or(0);
        match method {
            (dca::OBJECT, reg::METHOD | dereg::METHOD) | (dca::EXTENSION, identify::METHOD) => with(call),
            _ => on_qp(handle, call),
        }
    }
}

/// The oldest that has every function.
fn release() -> Release {
    Release::all()
        .find(|it| it.has_dmabuf())
        .expect("a release")
}

pub fn library() -> &'static Library {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    LIBRARY.get_or_init(|| {
        // SAFETY: they behave as far as the tests use them.
        unsafe { Library::resolve(release(), |name| NonNull::new(find(name) as Any)) }
            .expect("every function")
    })
}
