/* Reads the stacks of other threads without keeping their frames.
 *
 * Python code that did so could lose the GIL while it held a frame, and be left as its last owner. It would then free
 * that frame's tensors inside a driver call, and wait for torch's allocator, whose holder may be waiting to make one.
 */
#include "../_native/shim.h"

static PyObject *calls_from(PyObject *frame) {
  PyObject *calls = PyList_New(0);
  for (Py_INCREF(frame); calls && frame != Py_None;) {
    PyFrameObject *inner = (PyFrameObject *)frame;
    PyObject *call = Py_BuildValue("Ni", PyFrame_GetCode(inner), PyFrame_GetLineNumber(inner));
    frame = call ? PyObject_GetAttrString(frame, "f_back") : NULL;
    if (!frame || PyList_Append(calls, call)) Py_CLEAR(calls);
    Py_XDECREF(call);
    Py_DECREF((PyObject *)inner);
  }
  Py_XDECREF(frame);
  return calls;
}

/* Calls `current_frames`, and puts a list of (code, line) in the place of each frame. */
EXPORT PyObject *cudaly_runtime_stacks(PyObject *current_frames) {
  PyObject *stacks = PyObject_CallNoArgs(current_frames), *thread, *frame;
  for (Py_ssize_t position = 0; stacks && PyDict_Next(stacks, &position, &thread, &frame);) {
    PyObject *calls = calls_from(frame);
    if (!calls || PyDict_SetItem(stacks, thread, calls)) Py_CLEAR(stacks);
    Py_XDECREF(calls);
  }
  return stacks;
}
