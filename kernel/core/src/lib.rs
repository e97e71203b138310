//! The hns RoCE driver's logic, independent of the platform it runs on.
