# Nothing here is particular to quantemu: ASCEND_HOME_PATH may be a real toolkit, or the folder of `quantemu cann-home`.
cmake_minimum_required(VERSION 3.14)
project(aclnn_examples CXX)
set(CMAKE_CXX_STANDARD 11)

set(cann $ENV{ASCEND_HOME_PATH})
if(NOT EXISTS ${cann}/include/acl/acl.h)
  message(FATAL_ERROR "Set ASCEND_HOME_PATH to a CANN toolkit, or to the folder of `quantemu cann-home`")
endif()

foreach(program quant_matmul grouped_gelu)
  add_executable(${program} ${program}.cpp)
  target_include_directories(${program} PRIVATE ${cann}/include)
  target_link_libraries(${program} ${cann}/lib64/libascendcl.so ${cann}/lib64/libnnopbase.so ${cann}/lib64/libopapi.so)
endforeach()
