cmake_minimum_required(VERSION 3.24)
project(run_model LANGUAGES CXX)

find_package(cudagraph_ext REQUIRED)

add_executable(run_model main.cpp)
target_link_libraries(run_model PRIVATE cudagraph_ext::cudagraph_ext)
